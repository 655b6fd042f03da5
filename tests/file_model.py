"""A model of what can happen to a script's files: `python tests/file_model.py FIRST_SEED COUNT`.

Each seed draws a script, and a story of kills, failed writes and other people's doings between its starts. The files
must end as the plain script leaves them, or a warning must name them, and no content may vanish on the way. Every
start is forked from this process, so that a case takes a fraction of a second.
"""

import atexit
import contextlib
import errno
import gc
import hashlib  # noqa: F401
import io
import itertools
import json
import os
import random
import signal
import socket
import sqlite3
import sys
import tempfile
import textwrap
import time
import traceback
import types
from pathlib import Path

import rewriter.adapters.sqlite3
import rewriter.distributed.coordinator
import rewriter.engine.wrappers
import rewriter.runtime
import rewriter.runtime.startup
from rewriter.cli.main import main as command
from rewriter.store import disk, list_runs

CHANGES = {"write", "rename", "replace", "unlink", "remove", "link", "symlink", "mkdir", "rmdir", "truncate", "utime"}
BEFORE = {"results.txt": b"an earlier run\n", "model.bin": b"an earlier model", "stale.txt": b"stale"}

FOLDERS = [
    "os.makedirs('out')",
    "os.makedirs('out', exist_ok=True)",
    "assert not os.path.exists('out'); os.mkdir('out')",
    "shutil.rmtree('out', ignore_errors=True); os.mkdir('out')",
    "os.system('rm -rf out; mkdir out')",
    "if os.path.exists('out'): os.rename('out', f'old-{tag}')\nos.mkdir('out')",
]
# Each is what set-up does for it, and what a step does. `@` is the rank, and `line` differs from step to step.
HABITS = {
    "held log": ("log = open('out/log@.txt', 'w'); print('head', file=log)", "log.write(line)"),
    "held appended log": ("more = open('more@.txt', 'a', buffering=1); more.write('start\\n')", "more.write(line)"),
    "append": ("", "with open('results@.txt', 'a') as file: file.write(line)"),
    "overwrite": ("", "Path('model@.bin').write_text(line)"),
    "large": ("", "Path('out/large@.bin').write_bytes(line.encode() * 80_000)"),
    "own resume": ("w += 1000 * os.path.exists('last@.txt')", "Path('last@.txt').write_text(line)"),
    "settings": ("Path('out/settings.json').write_text(tag)", "pass"),
    "delete in set-up": ("Path('stale@.txt').unlink(missing_ok=True)", "pass"),
    "replace": ("", "Path('out/next@').write_text(line); os.replace('out/next@', 'out/best@')"),
    "keep two": ("", "Path(f'out/{n}-@.pt').write_text(line); Path(f'out/{n - 2}-@.pt').unlink(missing_ok=True)"),
    "rename a folder": (
        "",
        "os.mkdir(f'{tag}@.part'); Path(f'{tag}@.part/w').write_text(line); os.rename(f'{tag}@.part', f'{tag}@-{n}')",
    ),
    "rotate": (
        "Path('out/r@.log').write_text('')",
        "with open('out/r@.log', 'a') as file: file.write(line)\n"
        "if n % 4 == 3: os.replace('out/r@.log', 'out/r@.log.1')",
    ),
    "hard link": ("", "Path('new@').write_text(line); os.replace('new@', 'now@'); os.link('now@', f'keep-{tag}@-{n}')"),
    "symbolic link": ("", "Path('out/latest@').unlink(missing_ok=True); os.symlink(f'{n}.pt', 'out/latest@')"),
    "in place": (
        "Path('out/grid@').write_bytes(bytes(16))",
        "with open('out/grid@', 'r+b') as file: file.seek(n); file.write(b'%x' % n)",
    ),
    "status": ("status = open('out/status@', 'w')", "status.seek(0); status.write(line); status.truncate()"),
    "table": (
        "",
        "rows = json.loads(Path('table@.json').read_text() or '{}') if os.path.exists('table@.json') else {}\n"
        "Path('table@.json').write_text(json.dumps(rows | {f'{tag}{n}': w}))",
    ),
    "descriptor": ("raw = os.open('out/raw@', os.O_WRONLY | os.O_CREAT | os.O_TRUNC)", "os.write(raw, line.encode())"),
    "map": (
        "Path('out/map@').write_bytes(bytes(200_000))",
        "with open('out/map@', 'r+b') as file, mmap.mmap(file.fileno(), 0) as view: view[50_000 + n] += 1",
    ),
    "database": (
        "sql('out/a@.db', 'create table if not exists t (a)')",
        "sql('out/a@.db', 'insert into t values (?)', line)",
    ),
    "held database": (
        "db = sqlite3.connect('out/b@.db'); db.execute(f'pragma journal_mode = {JOURNAL}')\n"
        "db.execute('create table if not exists t (a)')",
        "db.execute('insert into t values (?)', [line])\nif n % 3 == 2 or sys.version_info < (3, 11): db.commit()",
    ),
    "databases left open": (
        "sql('out/c@.db', 'create table if not exists t (a)')",
        "last = sqlite3.connect('out/c@.db'); last.execute('insert into t values (?)', [line]); last.commit()\n"
        "last = sqlite3.connect('out/c@.db')",
    ),
    "C library": ("", "with io.FileIO(f'out/image{n}-@', 'w') as file: file.write(line.encode())"),
    "child": ("", "os.system(f'echo {w} > out/sample{n}-@.txt')"),
    "child appends": ("os.system('echo head > out/child@.txt')", "os.system(f'echo {w} >> out/child@.txt')"),
}  # fmt: skip
OF_RANKS = (
    "os.makedirs(f'saved-{tag}/{n}', exist_ok=True); Path(f'saved-{tag}/{n}/{rank}').write_text(line); meet()\n"
    "if rank == 0: os.rename(f'saved-{tag}/{n}', f'saved-{tag}/done{n}') if n % 2 else None\n"
    "if rank == 0 and n >= 2: shutil.rmtree(f'saved-{tag}/done{n - 2}' if n % 2 else f'saved-{tag}/{n - 2}')\nmeet()"
)
SCRIPT = """\
import rewriter.runtime as _detrain
_detrain.start(__name__)
import contextlib, io, json, mmap, os, shutil, sqlite3, sys
from pathlib import Path
import mishap
from mishap import meet

def sql(name, text, *values):
    with contextlib.closing(sqlite3.connect(name)) as db, db:
        db.execute(text, values)

tag, rank, w, JOURNAL = sys.argv[1], mishap.rank(), 0, {journal!r}
if rank == 0:
{folder}
meet()
{set_up}
{loops}
{steps}
        mishap.step()
meet()
{end}
"""


def draw_script(draw, ranks):
    habits = draw.sample(sorted(HABITS), draw.randint(1, 5))
    steps = ["mishap.begin(); n = 4 * epoch + step; w += n + ord(tag); line = f'{tag} {n} {w}\\n'"]
    for name in habits:
        steps.append(f"if n % {draw.choice([1, 1, 1, 2, 5])} == 0:\n{textwrap.indent(HABITS[name][1], '    ')}")
    loops = draw.choice(
        [
            "for epoch in _detrain.loop(range(3)):\n    for step in _detrain.loop(range(4)):",
            "for epoch in [0]:\n    for step in _detrain.loop(range(12)):",
        ]
    )
    text = SCRIPT.format(
        journal=draw.choice(["delete", "wal"]),
        folder=textwrap.indent(draw.choice(FOLDERS), "    "),
        set_up="\n".join(HABITS[name][0] for name in habits),
        loops=loops,
        steps=textwrap.indent("\n".join([*steps, OF_RANKS if ranks > 1 else ""]), " " * 8),
        end="db.commit(); db.close()" if "held database" in habits else "",
    )
    if ranks > 1:  # Each rank has files of its own.
        return "\n".join(map(_with_rank, text.split("\n")))
    return text.replace("@", "")


def _with_rank(line):
    parts = line.split("'")
    for index in range(1, len(parts), 2):
        if "@" in parts[index]:
            parts[index] = parts[index].replace("@", "{rank}")
            parts[index - 1] = parts[index - 1].removesuffix("f") + "f"
    return "'".join(parts)


class Start:
    """One start of a script, and how it is to go wrong."""

    def __init__(self, folder, tag="a", ranks=1, *, every=3, kill=None, full=None, plain=False):
        report = folder.parent / "report"
        report.write_bytes(b"")
        pair, leader, children = socket.socketpair(), 0, []
        for rank in range(ranks):
            if (child := os.fork()) == 0:
                os.setpgid(0, leader)
                for descriptor in (1, 2):
                    os.dup2(os.open(report, os.O_WRONLY | os.O_APPEND), descriptor)
                pair[1 - rank].close()
                os.chdir(folder)
                os.environ.update(DETRAIN_EVERY=f"{every}steps", DETRAIN_DISABLE=str(int(plain)))
                if ranks > 1:
                    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
                    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1024 + os.getpgrp() % 60000}
                    os.environ.update({name: str(value) for name, value in place.items()})
                is_unlucky = rank == (kill or full or (0, 0))[1] % ranks
                run(tag, rank, pair[rank] if ranks > 1 else None, kill if is_unlucky else None, is_unlucky and full)
            leader = leader or child
            with contextlib.suppress(OSError):
                os.setpgid(child, leader)
            children.append(child)
        for end in pair:
            end.close()
        statuses = [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader, signal.SIGKILL)
        self.status, self.said = next(filter(None, statuses), 0), report.read_text()
        self.steps = self.said.count("@step")


def run(tag, rank, peer, kill, full):
    def meet():
        if peer:
            peer.sendall(b".")
            if not peer.recv(1):
                raise ConnectionError

    def step():
        os.write(1, b"@step\n")
        if kill and kill[0] == "step" and next(count) == kill[1]:
            rewriter.process.current().session.wait()
            os.killpg(0, signal.SIGKILL)
        if kill and kill[0] == "crash" and next(count) == kill[1]:
            raise RuntimeError("a crash")

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in CHANGES and next(count) == kill[1]:
            os.killpg(0, signal.SIGKILL)

    def write_all(descriptor, data, stock=disk.write_all):
        if full[1] <= next(writes) < full[1] + full[0]:
            raise OSError(errno.ENOSPC, "No space left on device")
        stock(descriptor, data)

    count, writes, status = itertools.count(), itertools.count(), 0
    mishap, script = types.ModuleType("mishap"), types.ModuleType("__main__")
    vars(mishap).update(meet=meet, step=step, rank=lambda: rank, begin=lambda: os.write(1, b"@begin\n"))
    script.__file__, sys.argv = os.path.abspath("train.py"), ["train.py", tag]
    sys.modules.update(mishap=mishap, __main__=script)
    atexit._clear()
    signal.alarm(120)
    if full:
        disk.write_all = write_all
    sys.setprofile(watch if kill and kill[0] == "change" else None)
    try:
        exec(compile(Path("train.py").read_text(), script.__file__, "exec"), vars(script))
    except SystemExit as stop:
        status = stop.code
    except BaseException as error:
        traceback.print_exc()
        sys.last_value, status = error, 1
    if peer and status:
        peer.close()
    atexit._run_exitfuncs()
    for file in vars(script).values():
        if hasattr(file, "flush") and not file.closed:
            file.flush()
    os._exit(status)


def tree(folder):
    found = {}
    for home, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != ".detrain"]
        for path in (Path(home, name) for name in folders + files):
            content = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
            found[path.relative_to(folder).as_posix()] = content
    return found


def comparable(folder):
    """A database is its rows."""
    found = tree(folder)
    for name in [name for name in found if name.endswith(".db")]:
        with contextlib.closing(sqlite3.connect(folder / name)) as db:
            found[name] = list(db.iterdump())
    return {name: content for name, content in found.items() if ".db-" not in name}


def lost(folder, contents):
    there = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    return [content[:40] for content in contents if not any(each.startswith(content) for each in there)]


def records(folder):
    return [json.loads(path.read_text())["record"] for path in sorted(folder.glob(".detrain/runs/*/run.json"))]


def interfere(draw, folder, story, theirs):
    """Do what a user or a second run may do between two starts. Return whether the run's files may now differ."""
    files = sorted(name for name, content in tree(folder).items() if isinstance(content, bytes) and name != "train.py")
    doing = draw.choice(["note", "edit", "run", "run", "killed run", "restore", "prune"])
    story.append(doing)
    time.sleep(0.02)  # A file's time may lag the clock by a tick.
    if doing == "note" and (folder / "out").is_dir():
        theirs[name := f"out/notes{len(story)}.md"] = b"note %d" % draw.getrandbits(40)
        (folder / name).write_bytes(theirs[name])
    elif doing == "edit" and (logs := [name for name in files if name.endswith(".txt")]):
        with open(folder / (name := draw.choice(logs)), "ab") as file:
            file.write(b"edit %d\n" % draw.getrandbits(40))
        theirs[f"edit {len(story)}"] = (folder / name).read_bytes()
        story.append(name)
        return {name}
    elif doing.endswith("run"):
        kill = ("step", draw.randrange(12)) if doing == "killed run" else None
        story.append(Start(folder, "bcdefghijklmnopqrstuvwxyz"[len(story) % 25], story[0], kill=kill).said)
        return {"*"}
    elif doing in ("restore", "prune"):
        os.chdir(folder)
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            assert command(["restore"] if doing == "restore" else ["checkpoints", "prune", "--finished"]) == 0
        os.chdir(os.sep)
        assert doing == "prune" or not any(folder.glob(".detrain/runs/*/journal/*/away"))
    return set()


def check(seed, home):
    draw = random.Random(seed)
    ranks, every = draw.choice([1, 1, 1, 2]), draw.choice([1, 3, 5])
    script, whole, folder = draw_script(draw, ranks), home / "whole", home / "broken"
    for each in (whole, folder):
        each.mkdir()
        for name, content in (BEFORE | {"train.py": script.encode(), "pyproject.toml": b""}).items():
            (each / name).write_bytes(content)
            os.utime(each / name, (1e9, 1e9))
    plain = Start(whole, ranks=ranks, plain=True)
    assert plain.status == 0, plain.said
    story, theirs, touched, has_failed = [ranks], {}, set(), False
    try:
        for attempt in range(draw.randint(1, 4), -1, -1):
            kill = draw.choice(
                [("step", draw.randrange(9))] * 2
                + [("crash", draw.randrange(9)), ("change", draw.randrange(120)), ("change", draw.randrange(500))]
            )
            full = (draw.choice([1, 5, 10**6]), draw.randrange(90)) if draw.random() < 0.25 else None
            saved = any(folder.glob(".detrain/runs/*/checkpoints/*.json"))
            full = full if attempt and saved else None
            before, was_away = tree(folder), any(folder.glob(".detrain/runs/*/journal/*/away"))
            at_kill = [content for content in before.values() if isinstance(content, bytes)]
            start = Start(folder, "a", ranks, every=every, kill=kill if attempt else None, full=full)
            story += [kill if attempt else None, full, start.said]
            has_failed |= bool(full)
            if has_failed and start.status == 1 and ("File exists" in start.said or "not empty" in start.said):
                return  # What a failed journal could not record is not rolled back, and may be in the script's way.
            assert start.status in (0, -9) or full or "a crash" in start.said, "the script failed"
            assert has_failed or touched or "[outputs]" not in start.said, "a false alarm"
            if start.status == 2 and not was_away:
                moved = before.items() - tree(folder).items()
                assert not moved, f"a resume that stopped has changed {sorted(name for name, _ in moved)}"
            is_training = "@begin" in start.said or start.status == 0
            assert not lost(folder, [*theirs.values(), *([] if is_training else at_kill)]), "contents have vanished"
            if any(record["args"] == ["a"] and record["state"] == "finished" for record in records(folder)):
                break
            if any(run.checkpoints() for run in list_runs(folder / ".detrain") if run.record["args"] == ["a"]):
                touched |= interfere(draw, folder, story, theirs) if draw.random() < 0.5 else set()
        if start.status:
            return
        got, want = comparable(folder), comparable(whole)
        warnings = "".join(line for each in story for line in str(each).split("\n") if "[outputs]" in line)
        for name in want.keys() | (set() if "*" in touched else got.keys() - theirs.keys()):
            is_told = name in warnings or "more" in warnings or (has_failed and warnings)
            is_excused = name in touched or (is_told and (has_failed or "*" in touched))
            assert got.get(name, 0) == want.get(name, 0) or is_excused, f"{name}: {got.get(name)!r:.300}"
        for name in theirs if "*" not in touched else ():
            assert name.startswith("edit") or got.get(name) == theirs[name], f"{name} is not in its place"
        assert not lost(folder, [BEFORE["model.bin"], BEFORE["stale.txt"], BEFORE["results.txt"]]), (
            "an old file is gone"
        )
    except AssertionError as error:
        raise AssertionError(
            "\n".join(map(str, [script, *story, error])).replace("@step\n", ".").replace("@begin\n", "")
        ) from None


def main(first, count):
    os.fsync = lambda descriptor: None  # A kill loses nothing that was written, and there are many of them.
    gc.freeze()  # Or each child would copy the pages that a collection touches.
    failed = 0
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as home:
            try:
                check(seed, Path(home).resolve())
            except AssertionError as error:
                failed += 1
                print(f"seed {seed}:\n{error}\n")
        sys.stdout.flush()
    print(f"{count} cases, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
