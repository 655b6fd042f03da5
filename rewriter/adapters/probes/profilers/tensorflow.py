"""TensorFlow's profiler."""

from contextlib import ExitStack
from pathlib import Path

import tensorflow as tf


class Profiler:
    def __init__(self, folder: Path, rank: int) -> None:
        self._folder = folder if rank == 0 else folder / f"rank{rank}"
        self._is_running = self._is_recording = False
        self._step = ExitStack()

    def warm_up(self) -> None:
        """It has no warm-up of its own, so it gets a session that is thrown away."""
        if not self._is_running:
            tf.profiler.experimental.start(str(self._folder))
            self._is_running = True

    def record(self, step: int) -> None:
        if not self._is_recording:
            if self._is_running:
                self.stop()
            self.warm_up()
            self._is_recording = True
        self._step.close()
        self._step.enter_context(tf.profiler.experimental.Trace("train", step_num=step, _r=1))

    def stop(self) -> None:
        self._step.close()
        self._is_running = False
        tf.profiler.experimental.stop(save=self._is_recording)
