"""Two experiments are never spliced, whatever their variables are called, and no secret is stored."""

import hashlib

import numpy as np
import pytest
import xxhash
from harness import project, runs, train

from rewriter import credentials, store
from rewriter.identity import environment
from rewriter.identity.run import digest

KEY = "hf_" + "aB3" * 11
SCRIPT = """
import os, sys
import numpy as np
import report

gain = int(os.environ.get("EOS_TOKEN", 1))
logins = [os.environ.get(name) for name in ("HF_TOKEN", "DB_PASSWORD", "DB_URL", "MY_SECRET")]
w = np.zeros(2)
for step in range(8):
    grad = w - gain * np.random.randn(2)
    w -= 0.1 * grad
    os.environ["SESSION_TOKEN"] = f"renewed-{step}"
    report.step(w)
report.result(w)
"""


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(project(tmp_path_factory.mktemp("whole"), SCRIPT))


def stop(folder, whole, *args, script=SCRIPT, **variables):
    assert train(project(folder, script), *args, stop_at=whole.steps[3], how="term", **variables).status == -15


@pytest.mark.parametrize(
    "setting",
    [
        *("EOS_TOKEN=2", "PAD_TOKEN=<pad>", "START_TOKEN=start_of_sequence", "API_KEY=7", "USE_AUTH_TOKEN=true"),
        *("MASTER_SEED=1", "POD_SIZE=4", "PMI_THRESHOLD=0.5", "SLURM_SEED=1", "LORA_RANK=8", "RANK=8", "JOB_ID=3"),
        *("BOT_TOKEN=<bot>", "MASK_TOKEN=reserved_special_token_10"),
        *("SECRET=apple", "WATERMARK_SECRET=abcdefgh", "TEMP=0.7", "HOST=human", "VIEW_PORT=64"),
        *("COLUMNS=age,height", "LINES=5000", "TERM=entropy", "DISPLAY=1", "GROUP_RANK=8", "GLOBAL_RANK=4"),
    ],
)
def test_a_setting_counts_whatever_it_is_called(setting):
    name, value = setting.split("=")
    assert environment.comparable(name, {name: value}) == value


@pytest.mark.parametrize(
    "setting",
    [
        *("SLURM_JOB_ID=7", "MASTER_PORT=29500", "LOCAL_RANK=1", "RANK=0", "TEMP=/tmp/7", "REDIS_PORT=6379"),
        *("DB_HOST=node-7", "HF_TOKEN=old", "WANDB_API_KEY=ab12", "DB_PASSWORD=hunter2", f"ANYTHING={KEY}"),
        "SERVICE_TOKEN=4f1c9a7e5b2d8036c1a9e7f5",
    ],
)
def test_a_launchers_variable_or_a_certain_credential_does_not(setting):
    name, value = setting.split("=")
    assert environment.comparable(name, {name: value, "WORLD_SIZE": "2"}) is None


def test_rotated_credentials_resume_and_leave_no_trace(tmp_path, whole):
    def secrets(suffix):
        variables = {"HF_TOKEN": f"plain-{suffix}", "DB_PASSWORD": f"hunter-{suffix}", "MY_SECRET": "swordfish"}
        return ["--api-key", f"arg-{suffix}", "--token", "letmein"], variables | {"DB_URL": f"db://me:pw-{suffix}@db/a"}

    stop(tmp_path, whole, *secrets("old")[0], **secrets("old")[1])
    run = train(tmp_path, *secrets("new")[0], **secrets("new")[1])
    assert run.steps == whole.steps[4:]
    stored = b"".join(path.read_bytes() for path in (tmp_path / ".detrain").rglob("*") if path.is_file())
    words = [f"{word}-{suffix}" for word in ("plain", "hunter", "arg", "pw") for suffix in ("old", "new")]
    for word in (word.encode() for word in (*words, "swordfish", "letmein", "renewed-3")):
        traces = (word.decode(), xxhash.xxh3_64_hexdigest(word), hashlib.sha256(word).hexdigest())
        assert not [trace for trace in traces if trace.encode() in stored or trace in run.stderr]


def test_what_may_be_a_secret_is_compared_and_the_way_on_is_named(tmp_path, whole):
    stop(tmp_path, whole, "--token", "letmein", MY_SECRET="swordfish")
    other = train(tmp_path, "--token", "another", MY_SECRET="swordfish")
    assert "(they were: --token '<hidden>')" in other.stderr
    rotated = train(tmp_path, "--token", "letmein", MY_SECRET="marlin")
    assert not rotated.resumed and "DETRAIN_IGNORE=MY_SECRET" in rotated.stderr
    assert (
        train(tmp_path, "--token", "letmein", MY_SECRET="marlin", DETRAIN_IGNORE="MY_SECRET").steps == whole.steps[4:]
    )


def test_an_option_that_may_be_a_secret_is_hidden_but_compared():
    options = ["--wandb-key", "0a" * 20, "--db-pass=hunter2", "--pw", "swordfish", "--key", "name", "/home/me/data"]
    shown = ["--wandb-key", "<hidden>", "--db-pass=<hidden>", "--pw", "<hidden>", *options[5:]]
    assert credentials.to_show(options, {"PWD": "/home/me"}) == shown
    assert credentials.to_compare(options, {}) == options


def test_an_older_record_resumes_and_loses_its_secrets(tmp_path, whole):
    stop(tmp_path, whole)
    run, url = store.open_run(runs(tmp_path)[0]), "db://me:hunter2@db/a"
    identity = run.record["identity"] | {"environment": {"DB_URL": digest(url), "EOS_TOKEN": digest("1")}}
    run.update(identity=identity, args=["--api-key", "hunter2"])
    assert not train(tmp_path, "--api-key", "hunter2", DB_URL=url, EOS_TOKEN=2).resumed
    assert train(tmp_path, "--api-key", "rotated", DB_URL=url, EOS_TOKEN=1).steps == whole.steps[4:]
    record = (run.folder / "run.json").read_text()
    assert "hunter2" not in record and digest(url) not in record


@pytest.mark.parametrize(
    "reading",
    [
        'dict(os.environ).get("EOS_TOKEN", 1)',
        'os.environ.copy().get("EOS_TOKEN", 1)',
        'max([1] + [int(value) for name, value in os.environ.items() if name.startswith("EOS_")])',
        'max(int(dict(os.environ).get(name, 1)) for name in ("EOS_TOKEN", "GAIN"))',
        'max([1] + [int(value) for name, value in os.environ.items() if name.lower().startswith("eos_")])',
        'dict(os.environ) and os.environ.get("EOS_TOKEN", 1)',
    ],
)
def test_a_variable_counts_when_it_is_read_from_a_copy(tmp_path, whole, reading):
    padding = {f"UNREAD_{number}": 1 for number in range(12)}
    stop(tmp_path, whole, script=SCRIPT.replace('os.environ.get("EOS_TOKEN", 1)', reading), **padding)
    assert "the variable EOS_" in train(tmp_path, EOS_TOKEN=2).stderr
    assert train(tmp_path, UNREAD_1=2).steps == whole.steps[4:]


@pytest.mark.parametrize(
    ("source", "kept"),
    [
        ('wandb.login(key="0a1b2c3d")', 'wandb.login(key="<hidden>")'),
        ("os.environ['HF_TOKEN'] = 'abc'", "os.environ['HF_TOKEN'] = '<hidden>'"),
        ('{"password": "hunter2", "eos_token": "</s>"}', '{"password": "<hidden>", "eos_token": "</s>"}'),
        (f"load('{KEY}')  # db://me:pw@db", "load('<hidden>')  # db://me:<hidden>@db"),
        (f"WANDB_KEY = '{'0a' * 20}'; DB_PASS = 'hunter2'", "WANDB_KEY = '<hidden>'; DB_PASS = '<hidden>'"),
        ('eos_token = "end_of_text"; sort_key = "length"; second_pass = "true"', None),
        ('sorted(rows, key="name"), f"db://{user}:{word}@db"', None),
    ],
)
def test_a_credential_in_the_source_is_found(source, kept):
    assert credentials.without_keys_in_source(source.encode()).decode() == (kept or source)


BUFFERS = SCRIPT.replace(
    "w = np.zeros(2)",
    """junk = [np.full(100, float(os.getpid())) for _ in range(20)]
del junk
data, replay, spare = np.empty(100), np.empty(100), np.empty_like(np.ones(100))
bare = np.ndarray((10, 10))
data[:50] = np.load("data.npy")
w = np.zeros(2)""",
)


def test_what_is_loaded_into_empty_is_data_and_what_is_never_written_is_not(tmp_path, whole):
    np.save(tmp_path / "data.npy", np.ones(50))
    stop(tmp_path, whole, script=BUFFERS)
    for changed in (np.full(50, 2.0), np.zeros(50)):
        np.save(tmp_path / "data.npy", changed)
        assert "the contents of `data` changed" in train(tmp_path).stderr
    np.save(tmp_path / "data.npy", np.ones(50))
    assert train(tmp_path).steps == whole.steps[4:]


def test_a_link_from_before_empty_was_zeroed_is_excused_only_for_what_is_unwritten(tmp_path, whole):
    # Such a link has the digests of garbage, and no mark that says otherwise.
    old = """OLD = "DETRAIN_TEST_OLD" in os.environ
replay[:] = spare[:] = bare[:] = OLD
for step in range(8):
    sys.modules["rewriter.process"].current().session.active[0].entry.mark["zeroed"] = not OLD"""
    script = BUFFERS.replace("for step in range(8):", old)
    np.save(tmp_path / "data.npy", np.ones(50))
    stop(tmp_path, whole, script=script, DETRAIN_TEST_OLD=1)
    np.save(tmp_path / "data.npy", np.full(50, 2.0))
    assert "the contents of `data` changed" in train(tmp_path).stderr
    np.save(tmp_path / "data.npy", np.ones(50))
    assert train(tmp_path).steps == whole.steps[4:]
