import signal

import pytest
import worlds


@pytest.fixture(autouse=True, scope="session")
def foreground():
    """A suite that runs as a background job ignores SIGINT, and the scripts would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True, scope="module")
def closed_processes():
    """Adapters wrap Python's loader. Hundreds of their wrappers would make a deep import overflow the stack."""
    before = len(worlds.OPEN)
    yield
    while len(worlds.OPEN) > before:
        worlds.OPEN.pop().close()
