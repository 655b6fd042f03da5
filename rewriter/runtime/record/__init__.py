"""The record of a run: what ran, on what, and each checkpoint and resume. docs/run-records.md describes it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from rewriter.errors import DetrainError

__all__ = ["install", "log_folder", "model_folder", "tensorboard_writer"]


def install(process: Any) -> None:
    """Keep a record of the run that the process is about to open."""


def log_folder() -> Path:
    raise DetrainError("there is no run in this process")


def model_folder() -> Path:
    raise DetrainError("there is no run in this process")


def tensorboard_writer() -> Any:
    raise DetrainError("there is no run in this process")
