import signal

import pytest


@pytest.fixture(autouse=True, scope="session")
def foreground():
    """A suite that runs as a background job ignores SIGINT, and the scripts would inherit that."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
