"""Keep worker processes alive until the script has saved them.

Schedulers send SIGTERM to every process of a job. So a worker ignores it, and its parent stops it by another signal.
"""

from __future__ import annotations

import os
import signal
import weakref
from typing import Any

_QUIT = getattr(signal, "SIGVTALRM", None)


def outlast(*signals: int) -> None:
    """Call this in the worker."""
    if _QUIT is not None:
        for each in signals:
            signal.signal(each, lambda *_: None)  # A program that the worker starts would inherit SIG_IGN.
            signal.siginterrupt(each, False)
        signal.signal(_QUIT, lambda *_: os._exit(0))


def stop_by_other_signal(worker: Any) -> None:
    """Call this in the parent, with a `multiprocessing.Process` that has started."""
    # At exit multiprocessing goes past the process object to this private one.
    handle = weakref.ref(worker._popen)

    def terminate() -> None:
        if _QUIT and (child := handle()) is not None and child.poll() is None:
            os.kill(child.pid, _QUIT)
            if child.wait(1) is None:
                child.kill()

    if _QUIT is not None:
        worker._popen.terminate = terminate
