"""PyTorch-Ignite. Its engine has a loop over epochs and one over batches, each as a generator and as a function."""

from rewriter.plugin import Host

_LOOPS = ("_internal_run_as_gen", "_run_once_on_dataset_as_gen", "_internal_run_legacy", "_run_once_on_dataset_legacy")


def install(host: Host) -> None:
    for name in _LOOPS:
        host.wrap_loop(f"ignite.engine.engine:Engine.{name}")
