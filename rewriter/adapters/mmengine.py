"""MMEngine: its two loops that go by epochs, and the one that goes by iterations."""

from rewriter.plugin import Host


def install(host: Host) -> None:
    for name in ("EpochBasedTrainLoop.run", "EpochBasedTrainLoop.run_epoch", "IterBasedTrainLoop.run"):
        host.wrap_loop(f"mmengine.runner.loops:{name}")
