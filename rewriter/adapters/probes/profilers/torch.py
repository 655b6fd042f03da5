"""PyTorch's profiler."""

from pathlib import Path

import torch


class Profiler:
    def __init__(self, folder: Path, rank: int) -> None:
        self._folder, self._rank = folder, rank
        self._first: int | None = None
        self._is_running = False
        self._profile = torch.profiler.profile(schedule=self._action, on_trace_ready=self._export, record_shapes=True)

    def _action(self, step: int) -> object:
        actions = torch.profiler.ProfilerAction
        return actions.WARMUP if self._first is None else actions.RECORD

    def _export(self, profile: torch.profiler.profile) -> None:
        # TensorBoard's PyTorch plug-in looks for this ending, and Perfetto opens the file as it is.
        profile.export_chrome_trace(str(self._folder / f"rank{self._rank}.step{self._first}.pt.trace.json"))

    def warm_up(self) -> None:
        if not self._is_running:
            self._profile.start()
            self._is_running = True

    def record(self, step: int) -> None:
        self.warm_up()
        self._first = self._first or step
        self._profile.step_num = step - 1  # The trace then names each step by the run's own count.
        self._profile.step()

    def stop(self) -> None:
        self._profile.stop()
