"""fastai: its loop over epochs, and the one over batches."""

from rewriter.plugin import Host


def install(host: Host) -> None:
    host.wrap_loop("fastai.learner:Learner._do_fit")
    host.wrap_loop("fastai.learner:Learner.all_batches")
    host.register_external("plum")  # Its tables of overloads.
