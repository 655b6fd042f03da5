"""What is left as set-up made it holds no state. If the loop changes it all the same, it is saved or named."""

import contextlib
import contextvars
import itertools
import logging
import os
import queue
import socket
import subprocess
import sys
import tempfile
import threading
import types
from collections import OrderedDict, deque

import pytest
from worlds import bare_process, carried, difference

from rewriter.state.baseline import Baseline
from rewriter.state.snapshot import capture


@pytest.fixture
def process():
    process = bare_process()
    process.project._owned[__file__] = True
    return process


def named(process, world, change=lambda world: None):
    return [node.path() for node, _, _ in difference(process, world, change).problems]


@pytest.mark.parametrize(
    ("make", "change", "read"),
    [
        (threading.Event, threading.Event.set, threading.Event.is_set),
        (lambda: contextvars.ContextVar("phase", default=0), lambda each: each.set(2), lambda each: each.get()),
        (lambda: logging.Logger("train"), lambda each: each.setLevel(40), lambda each: each.isEnabledFor(20)),
        (lambda: types.MappingProxyType({"seen": []}), lambda each: each["seen"].append(1), dict),
    ],
)
def test_a_change_is_saved(process, make, change, read):
    first, second = carried(process, lambda: {"it": make()}, lambda world: change(world["it"]))
    assert read(second["it"]) == read(first["it"]) != read(make())


@pytest.mark.parametrize(("base", "arguments"), [(logging.Logger, ["train"]), (queue.Queue, []), (threading.Event, [])])
def test_what_a_subclass_of_the_script_adds_is_saved(process, base, arguments):
    class Counting(base):
        def count(self):
            self.calls = getattr(self, "calls", 0) + 1

    _, second = carried(process, lambda: {"it": Counting(*arguments)}, lambda world: world["it"].count())
    assert second["it"].calls == 1


def test_a_log_file_that_the_loop_has_added_goes_on(process, tmp_path):
    def change(world):
        handler = logging.FileHandler(tmp_path / "log", "w")
        handler.setFormatter(logging.Formatter("> {message}", style="{"))
        world["log"].addHandler(handler)
        world["log"].error("first")

    worlds = carried(process, lambda: {"log": logging.Logger("train")}, change)
    worlds[1]["log"].error("second")
    for world in worlds:
        world["log"].handlers[0].close()
    assert (tmp_path / "log").read_text() == "> first\n> second\n"


def test_the_outcome_of_a_command_is_data(process):
    done = subprocess.CompletedProcess(["score"], 0, "0.5")
    assert carried(process, dict, lambda world: world.update(done=done))[1]["done"].stdout == "0.5"


class Monitor(threading.Thread):
    def __init__(self):
        super().__init__(daemon=True)
        self.readings, self.leave = [], threading.Lock()

    def run(self):
        with self.leave:
            pass


class Ahead(Monitor):
    def __next__(self):
        return 1


@contextlib.contextmanager
def running(thread):
    with thread.leave:
        thread.start()
        yield thread
    thread.join()


def test_what_a_thread_keeps_in_its_attributes_is_saved(process):
    _, second = carried(process, lambda: {"monitor": Monitor()}, lambda world: world["monitor"].readings.append(3))
    assert second["monitor"].readings == [3]


def test_a_thread_that_the_loop_has_started_can_be_joined(process):
    def change(world):
        world["saver"] = threading.Thread(target=int)
        world["saver"].start()

    carried(process, dict, change)[1]["saver"].join()


def test_a_running_thread_is_named_if_it_is_drawn_from_or_the_loop_has_made_it(process):
    with running(Monitor()) as monitor, running(Ahead()) as ahead:
        assert named(process, {"monitor": monitor, "batches": ahead}) == ["batches"]
        assert named(process, {}, lambda world: world.update(monitor=monitor)) == ["monitor"]


def test_a_connection_that_the_loop_has_made_is_named_while_it_is_open(process):
    one, other = socket.socketpair()
    with one, other:
        assert not named(process, {"link": one})
        assert named(process, {}, lambda world: world.update(link=one)) == ["link"]
    assert not named(process, {}, lambda world: world.update(link=one))


def test_a_program_or_a_pipe_that_the_script_reads_from_is_named(process):
    command = [sys.executable, "-S", "-c", "import sys; sys.stdin.read()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as program:
        world = {"simulator": program, "replies": program.stdout, "orders": program.stdin}
        assert named(process, world) == ["simulator", "replies"]
    assert not named(process, world)


@pytest.mark.parametrize("make", [tempfile.NamedTemporaryFile, tempfile.SpooledTemporaryFile])
def test_a_temporary_file_is_named_once_the_loop_writes_to_it(process, make):
    with make() as file:
        assert not named(process, {"spill": file})
        assert named(process, {"spill": file}, lambda world: file.write(b"1")) == ["spill"]


class Cached:
    def __init__(self):
        self._local = threading.local()


def test_a_private_attribute_of_the_script_is_named_too(process):
    assert named(process, {"own": Cached()}, lambda world: setattr(world["own"]._local, "n", 1)) == ["own._local"]


def test_links_that_only_order_threads_or_take_output_are_not_named(process):
    world = {
        "orders": [threading.Lock(), threading.Condition(), threading.Semaphore(), queue.Queue()],
        "records": queue.SimpleQueue(),
        "output": [sys.__stdout__, logging.StreamHandler(), os.environ],
    }
    assert not named(process, world)
    world["records"].put("a batch")
    assert named(process, world)


CHANGES = {
    dict: lambda table, n: (table.update({n: [n]}), table.pop(n - 5000, None)),
    OrderedDict: lambda table, n: (table.update({(n,): n}), table.pop((n - 5000,), None)),
    list: lambda items, n: (items.append(n), len(items) > 5000 and items.pop(0)),
    deque: lambda items, n: (items.append([n]), len(items) > 5000 and items.popleft()),
    set: lambda items, n: items.add(n) if n % 6000 else items.clear(),
}


@pytest.mark.parametrize("cls", CHANGES)
def test_a_container_that_a_thread_keeps_changing_is_saved(process, cls):
    container, numbers, stop = cls(), itertools.count(1), threading.Event()
    for number in itertools.islice(numbers, 5000):
        CHANGES[cls](container, number)

    def churn():
        while not stop.is_set():
            CHANGES[cls](container, next(numbers))

    thread, interval = threading.Thread(target=churn), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(3):
            assert not capture(Baseline(process.state, {"readings": container})).problems
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
