import contextlib
import gc
import os
import threading

import pytest

from rewriter import collector
from rewriter.outputs.hooks import Hooks


@contextlib.contextmanager
def paused_by_another_thread():
    began, may_end = threading.Event(), threading.Event()

    def hold():
        with collector.paused():
            began.set()
            may_end.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    began.wait()
    try:
        yield
    finally:
        may_end.set()
        thread.join()


def test_the_collector_stays_off_until_the_last_pause_ends_whichever_began_first():
    with contextlib.ExitStack() as first:
        first.enter_context(collector.paused())
        with paused_by_another_thread():
            first.close()
            assert not gc.isenabled()
    assert gc.isenabled()


def test_a_collector_that_the_script_switched_off_stays_off():
    gc.disable()
    try:
        with collector.paused():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_inherit_the_pause_of_a_thread_that_it_lacks():
    with paused_by_another_thread():
        if not (child := os.fork()):
            os._exit(0 if gc.isenabled() else 1)
        assert os.waitpid(child, 0)[1] == 0


def test_no_finalizer_runs_under_the_lock_of_the_output_files():
    """That of an h5py object takes h5py's lock, whose holder may be writing a file."""
    finalized = []

    class Cycle:
        def __init__(self):
            self.itself = self

        def __del__(self):
            finalized.append(True)

    with Hooks(None, None).own_work():
        for _ in range(20_000):
            Cycle()
        assert not finalized
    assert gc.isenabled()
