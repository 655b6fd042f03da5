"""Make training scripts deterministic and resumable to the same bits."""

__version__ = "0.1.0"
