"""A save that fails costs that checkpoint, and nothing else."""

import pytest
from harness import project, reference, train

SCRIPT = """
    import errno, os, random
    import report

    def fail_once(name):
        real = getattr(os, name)

        def failing(*paths, **options):
            if os.sep + "checkpoints" not in str(paths[:1]):
                return real(*paths, **options)
            setattr(os, name, real)
            raise OSError(errno.EIO, os.strerror(errno.EIO))

        setattr(os, name, failing)

    w, lr = 0.0, 0.1
    for step in range(12):
        if step == 3 and b"FAILING" in os.environb:
            fail_once(os.environb[b"FAILING"].decode())
        grad = w - random.random()
        w -= lr * grad
        report.step(w)
    report.result(w)
"""


@pytest.fixture
def folder(tmp_path):
    return project(tmp_path, SCRIPT)


def test_a_folder_that_cannot_be_listed_at_the_first_save_does_not_stop_training(folder):
    whole = reference(folder)
    first = train(folder, FAILING="listdir", stop_at=whole.steps[10], how="crash")
    assert first.steps == whole.steps[:11], first.stderr
    assert "Input/output error" in str(*first.warnings)
    assert train(folder).steps == whole.steps[10:]


def test_the_save_on_a_signal_is_not_blamed_for_the_failure_of_the_one_before(folder):
    whole = reference(folder)
    first = train(folder, FAILING="replace", stop_at=whole.steps[6], how="term")
    assert "Input/output error" in str(*first.warnings)
    assert "saved at step 7" in first.stderr
    assert train(folder).steps == whole.steps[7:]
