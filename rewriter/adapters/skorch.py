"""skorch: its loop over epochs, and the one over batches."""

from rewriter.plugin import Host


def install(host: Host) -> None:
    host.wrap_loop("skorch.net:NeuralNet.fit_loop")
    host.wrap_loop("skorch.net:NeuralNet.run_single_epoch")
