# ruff: noqa: F401, F811 - `project` is an imported fixture
from rewriting import project

from rewriter.store import LoopSnapshot, Writer, create_run


def test_files(project):
    assert "No file" in project.run("status").out
    for name in ("a.py", "b.py", "c.py"):
        project.write(name)
    project.run("instrument", ".")
    project.append("b.py", b"# mine\n")
    (project.root / "c.py").unlink()
    assert "a.py: instrumented\n  b.py: instrumented, edited since\n  c.py: gone\n" in project.run("status").out


def test_runs(project):
    record = {"script": "train.py", "args": ["--lr", "1"], "state": "unfinished"}
    create_run(project.root / ".detrain", record | {"state": "finished"})
    failures = []
    writer = Writer(
        create_run(project.root / ".detrain", record), on_failure=failures.append, on_commit=lambda *_: None
    )
    writer.submit(1, [LoopSnapshot("link", {}, b"not a pickle", [])], {"step": 35, "position": []})
    writer.wait()
    report = project.run("status").out
    assert not failures and "(train.py --lr 1): can be resumed from step 35" in report and "1 finished" in report
