"""scikit-learn's multi-layer perceptrons, with the solvers `adam` and `sgd`."""

from rewriter.plugin import Host


def install(host: Host) -> None:
    host.wrap_loop("sklearn.neural_network._multilayer_perceptron:BaseMultilayerPerceptron._fit_stochastic")
