import pytest
from harness import PYTHON, assert_resumes

EPOCHS = """
import sys
import numpy as np
import report

batches = int(sys.argv[1])
x, w, totals = np.random.randn(batches, 3), np.zeros(3), []
for epoch in range(12 // batches):
    total = 0.0
    for row in np.random.permutation(x):
        grad = w - row + np.random.normal(0, 0.1, 3)
        w -= 0.1 * grad
        total += grad.sum()
        report.step(w)
    totals.append(total)
report.result(w, totals, epoch)
"""


@pytest.mark.parametrize("how", ["kill", "term", "crash"])
@pytest.mark.parametrize("batches", ["4", "1"])
def test_checkpoints_on_the_first_the_last_and_the_only_batch(tmp_path, batches, how):
    kills = (5, 8, 12) if how == "term" else (6, 9)
    assert_resumes(tmp_path, EPOCHS, kills, how=how, command=(*PYTHON, batches))


def test_phases_folds_and_closures(tmp_path):
    assert_resumes(tmp_path, "fixtures/scripts/numpy/phases.py", (3, 7, 10, 13, 16), redo=3)


def test_a_text_file_is_replayed_under_a_generator_that_logs(tmp_path):
    script = """
        import random, report
        with open("rows.txt", "w") as file:
            file.writelines(f"{n}\\n" for n in range(9))

        def rows(meter):
            with open("rows.txt") as file:
                for line in file:
                    yield float(line) + random.random()
                    print(sum(meter) / len(meter))

        w, lr = 0.0, 0.1
        for epoch in range(2):
            meter = []
            for x in rows(meter):
                grad = w - x + random.random()
                w -= lr * grad
                meter.append(w)
                report.step(w)
        report.result(w)
    """
    assert_resumes(tmp_path, script, (5, 15))


def test_a_module_that_is_first_imported_in_the_loop_and_a_variable_that_is_set_there(tmp_path):
    assert_resumes(tmp_path, "fixtures/scripts/numpy/late_import", (7, 14), every=2)


@pytest.mark.slow
def test_the_rows_and_the_chunks_of_a_table(tmp_path):
    script = """
        import numpy as np, pandas as pd, report
        pd.DataFrame(np.random.randn(8, 2)).to_csv("rows.csv", index=False)
        table, w = pd.read_csv("rows.csv"), np.zeros(2)
        columns = table.columns
        for _, row in table.sample(frac=1).iterrows():
            grad = w - row[columns].to_numpy()
            w -= 0.1 * grad
            report.step(w)
        for chunk in pd.read_csv("rows.csv", chunksize=1):
            grad = w - chunk.to_numpy()[0]
            w -= 0.1 * grad
            report.step(w)
        report.result(w)
    """
    assert_resumes(tmp_path, script, (5, 14))
