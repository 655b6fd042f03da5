"""Closing a process takes back all that seeding, pools and readings installed, and the next one works as well."""

import subprocess
import sys

SCRIPT = """
import concurrent.futures.process, concurrent.futures.thread, datetime, multiprocessing.pool, multiprocessing.spawn
import os, pathlib, platform, random, socket, sys, tempfile, time, uuid
from random import randint
from rewriter.determinism import pools, readings, seeding
from rewriter.process import Current, Process
from rewriter.workspace.settings import Settings

def everything():
    modules = [each for name, each in list(sys.modules.items()) if not name.startswith(("rewriter", "__"))]
    classes = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
    owners = {id(each): each for each in (*modules, *classes)}
    found = {(key, name): value for key, owner in owners.items() for name, value in vars(owner).items()}
    return owners, {key: value for key, value in found.items() if callable(value) or isinstance(value, classmethod)}

def draw(_):
    return randint(0, 10**9), random.random(), random.Random().random()

def run():
    process = Current.process = Process(Settings(), pathlib.Path.cwd(), __file__)
    seeding.install(process, 7)
    pools.install(process)
    readings.install(process)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        drawn = list(pool.map(draw, range(4)))
    process.close()
    return drawn

(owners, before), finders, imported = everything(), list(sys.meta_path), randint
assert run() == run()
after = everything()[1]
changed = [(owners[key[0]], key[1]) for key, value in before.items() if after.get(key) is not value]
assert not changed, changed
assert type(random) is type(sys) and randint is imported and sys.meta_path == finders
assert random.Random().random() != random.Random().random()
"""


def test_nothing_is_left_behind(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
