"""What matters on a GPU, tried without one: the real dispatcher and lazy start, with stand-ins for the kernels."""

import pytest
from harness import assert_resumes, project, reference, train

pytestmark = pytest.mark.slow


def test_a_device_that_starts_inside_the_loop_and_cudnns_dropout_state(tmp_path):
    # With seeds still queued; with a dropout buffer in use; with one that is about to be replaced.
    script = "fixtures/scripts/torch/stand_in_cuda.py"
    assert_resumes(tmp_path, script, (3, 10, 12), every=5, how="term", seeded=True)
    (warning,) = train(tmp_path / "whole", "compile").warnings
    assert "`torch.compile` replaces cuDNN's dropout state" in warning


ATTENTION = """
    import warnings, torch, report
    from torch.nn.functional import scaled_dot_product_attention as attend
    seen = []

    def backward(grad, query, key, value, out, logsumexp, cum_q, *args, **kwargs):
        assert torch.are_deterministic_algorithms_enabled() and cum_q is None
        seen.append(torch.is_deterministic_algorithms_warn_only_enabled())
        if kwargs.get("scale") and not seen[-1]:
            raise RuntimeError("this makes the algorithm non-deterministic")
        return grad, grad, grad

    kernels, x = torch.library.Library("aten", "IMPL"), torch.ones(1, 1, 4, 8, requires_grad=True)
    kernels.impl("_scaled_dot_product_flash_attention_backward", backward, "CPU")
    flash = torch.ops.aten._scaled_dot_product_flash_attention_backward
    with torch.no_grad():
        flash(x, x, x, x, x, x, None, None, 4, 4, 0.0, False, x, x)
        flash(x, x, x, x, x, x, None, None, 4, 4, 0.0, False, x, x, scale=2.0)
    assert seen == [False, False, True], seen

    def backward_on_cpu(grad, *args, **kwargs):
        seen.append(torch.is_deterministic_algorithms_warn_only_enabled())
        return grad.clone(), grad.clone(), grad.clone()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        kernels.impl("_scaled_dot_product_flash_attention_for_cpu_backward", backward_on_cpu, "CPU")
    attend(x, x, x).sum().backward()
    torch.nn.TransformerEncoderLayer(8, 1, 8, dropout=0)(x[0]).sum().backward()
    assert seen[3:] == [False, False], seen
    assert torch.is_deterministic_algorithms_warn_only_enabled() and not torch.backends.cuda.cudnn_sdp_enabled()

    torch.use_deterministic_algorithms(True)
    attend(x, x, x).sum().backward()
    assert not torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(False)
    assert torch.are_deterministic_algorithms_enabled() and torch.is_deterministic_algorithms_warn_only_enabled()
    report.result()
"""


def test_attentions_backward_pass_runs_without_warn_only_and_nothing_else_does(tmp_path):
    reference(project(tmp_path, ATTENTION, "--seed-only"))


NO_SUCH_FORM = """\
    import os, pickle, sys, warnings, torch, report
    warnings.simplefilter(sys.argv[1])
    torch.backends.cudnn.benchmark = True
    assert not torch._C._get_cudnn_benchmark() and torch._C._get_cudnn_deterministic()
    assert torch.are_deterministic_algorithms_enabled() and os.environ["CUBLAS_WORKSPACE_CONFIG"]
    assert not {"tensorflow", "libcst", "rich"} & sys.modules.keys() and pickle.dumps(warnings.filters)
    for _ in range(2):
        torch.zeros(3).put_(torch.tensor([0, 0]), torch.ones(2))
    report.result(torch.rand(()), torch.seed())
"""


def test_an_operation_with_no_deterministic_form_runs_with_our_warning_under_any_filter(tmp_path):
    folder = project(tmp_path, NO_SUCH_FORM, "--seed-only")
    first, second = (reference(folder, action, warns=True) for action in ("ignore", "error"))
    assert first.result == second.result and first.warnings == second.warnings
    (warning,) = first.warnings
    assert "`put_` at train.py:" in warning and warning.endswith("[nondeterministic]")
    strict = train(folder, "ignore", DETRAIN_STRICT=1)
    assert strict.status == 2 and "`put_`" in strict.stderr and "Traceback" not in strict.stderr


def test_closing_the_run_puts_the_libraries_settings_back(tmp_path):
    script = """
        import os, warnings, numpy as np, torch
        from pathlib import Path
        from rewriter.determinism import seeding
        from rewriter.process import Process
        from rewriter.workspace.settings import Settings

        def settings():
            return [
                torch.backends.cudnn.deterministic,
                torch.backends.cuda.cudnn_sdp_enabled(),
                torch.are_deterministic_algorithms_enabled(),
                torch.utils.deterministic.fill_uninitialized_memory,
                os.environ.get("CUBLAS_WORKSPACE_CONFIG"),
                type(warnings.filters[0][1]),
                id(np.empty),
                id(torch.empty),
                torch.seed,
                torch.utils.data._utils.worker._worker_loop,
            ]

        before = settings()
        for _ in range(2):
            process = Process(Settings(), Path.cwd(), os.path.abspath(__file__))
            seeding.install(process, 1)
            assert all(old != new for old, new in zip(before, settings())), (before, settings())
            process.close()
            assert settings() == before, (before, settings())
    """
    run = train(project(tmp_path, script, instrument=False), CUBLAS_WORKSPACE_CONFIG=None)
    assert (run.status, run.warnings) == (0, []), run.stderr
