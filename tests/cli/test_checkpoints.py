"""`checkpoints list`, `show`, `export` and `prune`, on runs made without the runtime."""

import json
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from stored import Recorder, chain, contents, files, flip, numbers, saved_run, snapshot, strays, tree

from rewriter.cli.main import main
from rewriter.outputs.journal import Journal
from rewriter.store import list_runs, sealed
from rewriter.workspace.project import find_root

WEIGHT = np.arange(6, dtype="f4").reshape(2, 3)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("CKPT_DIR", str(tmp_path / "home"))
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"


@pytest.fixture
def command(home, capsys):
    def call(*arguments, status=0):
        assert main(["checkpoints", *map(str, arguments)]) == status
        return capsys.readouterr()

    return call


def model_run(home):
    """Two checkpoints of a model whose head changed in this epoch, its body in earlier ones, and its stem never."""

    def level(name, loop, weights, data):
        variables = [
            {"name": "net", "type": "Net", "bytes": data.nbytes},
            {"name": "best", "type": "float", "bytes": 0},
        ]
        models = {"net": {"stem": None, "body": None, "head": None, "tied": None} | weights}
        return snapshot(
            name, {"loop": loop, "count": 2, "ended": False, "variables": variables, "models": models}, s=data.tobytes()
        )

    whole = {"tensor": "s", "dtype": "F32", "shape": [2, 3], "offset": 0, "strides": [3, 1]}
    turned = whole | {"shape": [3, 2], "strides": [1, 3]}
    run = saved_run(home, name="baseline", args=["--lr", "0.1"])
    writer = Recorder(run)
    parent = level("epoch", "train.py:10", {"body": turned, "head": whole, "tied": whole}, WEIGHT)
    for number in (1, 2):
        writer.save(
            number, [parent, level(f"s{number}", "train.py:12", {"head": whole, "tied": whole}, WEIGHT + number)]
        )
    return run


def fill(run, *names):
    for name in names:
        (run.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (run.folder / name).write_text(name)


def test_an_empty_folder(command, home):
    assert "no runs" in command("list").out
    assert json.loads(command("list", "--json").out)["runs"] == []
    assert command("prune").out == "nothing to free\n"
    assert "CKPT_DIR" in command("show", status=2).err
    assert not home.exists()


def test_list(command, home):
    old, new = saved_run(home, 5, state="finished"), model_run(home)
    flip(old.checkpoints()[1].path)
    new.acquire()
    text, listed = command("list").out, json.loads(command("list", "--json").out)["runs"]
    new.release()
    assert [(run["run"], run["state"]) for run in listed] == [
        (new.folder.name, "running"),
        (old.folder.name, "finished"),
    ]
    assert [(each["number"], each["step"], bool(each["problem"])) for each in listed[1]["checkpoints"]] == [
        (5, 5, False),
        (4, None, True),
        (1, 1, False),
    ]
    assert listed[1]["bytes"] == sum(map(len, tree(old.folder).values()))
    for words in ("train.py --lr 0.1", "named baseline", "batch 5", "s ago", "kB", "damaged"):
        assert words in text
    assert "batch 5" not in command("list", "baseline").out


def test_show(command, home):
    saved_run(home, 1)
    run = model_run(home)
    text = command("show", "--check").out
    for words in ("checkpoint 2", "train.py:12", "best", "float", "every checksum holds"):
        assert words in text
    for name in ("baseline:1", f"{run.folder.name}:1", f"{run.folder}:1", run.checkpoints()[1].path):
        shown = json.loads(command("show", name, "--json").out)
        assert shown["step"] == 1
        assert shown["models"] == [{"name": "net", "stored": ["body", "head", "tied"], "left_to_setup": ["stem"]}]
    flip(*files(run, "00000002.*.safetensors"))
    assert "checksum" in command("show", "--check", status=2).err


def test_stored_text_cannot_drive_the_terminal(command, home):
    saved_run(home, 1, args=["\x1b[2J"])
    assert "\x1b" not in command("list").out + command("show").out


def test_export_takes_each_weight_from_its_last_link_and_names_the_rest(command, home, tmp_path):
    model_run(home)
    result = command("export", "net")
    assert "strict=False" in result.err
    assert result.err.splitlines()[1:] == ["  stem"]
    weights = load_file(tmp_path / "net.safetensors")
    np.testing.assert_equal(weights, {"body": WEIGHT.T, "head": WEIGHT + 2, "tied": WEIGHT + 2})

    assert "--force" in command("export", "--from", "baseline:1", status=2).err
    command("export", "--from", "baseline:1", "--force")
    np.testing.assert_equal(load_file(tmp_path / "net.safetensors")["head"], WEIGHT + 1)


def test_export_does_not_mix_in_a_model_that_the_variable_held_before(command, home, tmp_path):
    view = {"tensor": "s", "dtype": "F32", "shape": [6], "offset": 0, "strides": [1]}

    def unchanged(array):
        return view | {"tensor": None, "digest": sealed.digest(array.tobytes())}

    earlier = snapshot("fold", {"models": {"net": {"stem": view, "body": view}}}, s=WEIGHT.tobytes())
    weights = {"stem": unchanged(-WEIGHT), "body": unchanged(WEIGHT)}
    Recorder(saved_run(home)).save(1, [earlier, snapshot("step", {"models": {"net": weights}})])
    assert command("export").err.splitlines()[1:] == ["  stem"]
    np.testing.assert_equal(load_file(tmp_path / "net.safetensors"), {"body": WEIGHT.ravel()})


def test_export_refuses_a_model_that_it_cannot_write_whole(command, home):
    Recorder(saved_run(home)).save(
        1, [snapshot("a", {"models": {"net": {"shard": {"tensor": None, "dtype": "DTensor"}}}})]
    )
    assert "shard is not a plain tensor (DTensor)" in command("export", status=2).err


def test_export_falls_back_and_says_so_unless_one_checkpoint_was_named(command, home, tmp_path):
    flip(*files(model_run(home), "00000002.*.safetensors"))
    assert "checksum" in command("export", "--from", "baseline:2", status=2).err
    result = command("export")
    assert "trying the checkpoint before" in result.err
    assert "at step 1" in result.out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "--help"),
        (["show", "nonesuch"], "no run 'nonesuch'"),
        (["show", "2"], "give more"),
        (["show", "baseline:9"], "one of 2, 1"),
        (["show", "--rank", "3"], "no rank 3"),
        (["show", "."], "not a run's folder"),
        (["export", "other"], "one of net"),
        (["export", "-o", "absent/x"], "folder that exists"),
        (["prune", "", "--all"], "no run ''"),
        (["prune", "--keep", "0"], "--all"),
        (["prune", "--older-than", "soon"], "30d"),
    ],
)
def test_mistakes_get_one_line_and_change_nothing(command, home, tmp_path, arguments, words):
    saved_run(home)
    model_run(home)
    before = tree(tmp_path)
    (line,) = command(*arguments, status=2).err.splitlines()
    assert words in line
    assert tree(tmp_path) == before


def test_prune_keeps_every_run_resumable_and_tells_of_the_journal(command, home):
    done, going = saved_run(home, 5, state="finished"), saved_run(home, 5)
    Recorder(going).discard_after(4)
    for run in (done, going):
        fill(run, "journal/rank0/aside/last.pt", "logs/events", "models/best.pt", "sources/train.py")
    before = tree(home)
    assert "kept 1 set-aside file with no other copy" in command("prune", "--dry-run").out
    plan = command("prune", "--set-aside", "--dry-run").out
    assert tree(home) == before
    text = command("prune", "--set-aside").out
    assert text == plan.replace("would remove", "removed").replace("would free", "freed")
    assert text.count("journal/") == 1
    assert (numbers(done), numbers(going)) == ([5], [4])
    assert contents(going.checkpoints()[0].load()) == contents(chain(4))
    assert not strays(done) | strays(going)
    assert [path for path in before if not path.exists() and path.parent.name != "checkpoints"] == [
        done.folder / "journal/rank0/aside/last.pt"
    ]
    assert command("prune").out == "nothing to free\n"


def test_prune_keeps_a_sound_checkpoint_when_the_newest_is_damaged_and_all_when_none_is(command, home):
    some, none = saved_run(home, 5), saved_run(home, 2)
    for path in files(some, "00000005.*.safetensors") + files(none, "*.safetensors"):
        flip(path)
    before = tree(none.folder)
    assert "none of its checkpoints is usable" in command("prune").out
    assert numbers(some) == [4]
    assert tree(none.folder) == before


def test_prune_never_touches_a_live_run_or_a_newer_one(command, home, monkeypatch):
    live = saved_run(home, 5)
    live.acquire(1)
    with monkeypatch.context() as later_release:
        later_release.setattr(sealed, "FORMAT", 3)
        saved_run(home, 5)
    before = tree(home)
    text = command("prune", "--all", "--logs", "--models").out
    assert live.is_live()
    live.release()
    assert "it is running" in text
    assert "format 3" in text
    assert "format 3" in command("list").out
    assert tree(home) == before


def test_removing_runs_spares_logs_models_and_what_is_not_ours(command, home, tmp_path):
    done, going = saved_run(home, 2, state="finished"), saved_run(home, 2)
    fill(done, "sources/train.py", "events.jsonl")
    fill(going, "logs/events", "models/best.pt", "notes.txt", "checkpoints/mine.pt")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/kept").touch()
    (done.folder / "journal").symlink_to(tmp_path / "elsewhere")
    (home / "weights.pt").touch()

    command("prune", "--finished")
    assert not done.folder.exists()
    assert numbers(going) == [2]
    assert "--models removes it" in command("prune", "--all", "--logs").out
    assert (going.folder / "models/best.pt").exists()
    assert "notes.txt (it is not ours)" in command("prune", "--all", "--models").out
    assert list_runs(home, on_damaged=pytest.fail) == []
    assert {path.name for path in tree(tmp_path)} == {"kept", "weights.pt", "notes.txt", "mine.pt"}


def test_prune_spares_a_run_whose_journal_holds_the_scripts_present_files(command, home):
    fill(saved_run(home, 5), "journal/rank0/aside/last.pt", "journal/rank0/away")
    before = tree(home)
    assert "killed while resuming" in command("prune", "--all").out
    assert tree(home) == before


@pytest.mark.parametrize("copied", [False, True])
def test_prune_follows_the_journal_to_other_filesystems_but_only_to_our_folders(command, home, tmp_path, copied):
    run = saved_run(home, 1, state="finished")
    ours, theirs = tmp_path / f".detrain-aside-{run.folder.name}-rank0", tmp_path / "data"
    for folder in (ours, theirs):
        folder.mkdir()
        (folder / "large.pt").touch()
    journal = Journal(run.folder / "journal/rank0", tmp_path / "original" if copied else find_root(Path.cwd()))
    journal.note("elsewhere", [str(ours), str(theirs)])
    journal.close()
    assert ("kept 1 set-aside file" in command("prune").out) != copied
    assert ours.exists()
    command("prune", "--set-aside")
    assert (ours.exists(), theirs.exists()) == (copied, True)


def test_prune_by_age_and_by_name(command, home, monkeypatch):
    with monkeypatch.context() as past:
        past.setattr(time, "time", lambda now=time.time: now() - 3 * 86400)
        old = saved_run(home, 5)
    new, named = saved_run(home, 5), saved_run(home, 5, name="sweep")
    command("prune", "--all", "--older-than", "2d")
    command("prune", "sweep", "--keep", "2")
    assert (old.folder.exists(), numbers(new), numbers(named)) == (False, [5, 4, 1], [5, 4])
