"""Instrumented scripts with CKPT_DIR in a bucket: each start is on a new machine, and the commands run on a laptop."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from buckets import KEY_ID, SECRET, TOKEN, cloud_for, refusal, request
from harness import PYTHON, ROOT, environment, project, reference, train
from launchers import ENGINES, ranks

from rewriter.cli.main import main
from rewriter.diagnose.doctor import examine
from rewriter.store.tensorfile import is_stub

SCRIPT = "fixtures/scripts/bucket/descent.py"


@pytest.fixture
def cloud(monkeypatch):
    with cloud_for(monkeypatch) as cloud:
        yield cloud


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return reference(project(tmp_path_factory.mktemp("whole"), SCRIPT))


@pytest.fixture
def start(cloud, tmp_path):
    def on_a_new_machine(script=SCRIPT, **options):
        shutil.rmtree(tmp_path / "machine", ignore_errors=True)
        return train(project(tmp_path / "machine", script), **{"every": 2, **cloud.variables, **options})

    return on_a_new_machine


@pytest.fixture
def laptop(cloud, tmp_path, monkeypatch, capsys):
    (tmp_path / "laptop").mkdir()
    monkeypatch.chdir(tmp_path / "laptop")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def command(*arguments, status=0):
        capsys.readouterr()
        assert main(list(arguments)) == status, capsys.readouterr()
        assert not os.listdir()
        return "".join(capsys.readouterr())

    return command


def test_a_run_goes_on_after_a_kill_and_after_sigterm_and_keeps_no_credential(cloud, start, whole, tmp_path):
    # Only moto takes a token that it has not issued.
    secrets = {"AWS_SESSION_TOKEN": None if "TEST_S3_PORT" in os.environ else TOKEN, "DETRAIN_DEBUG": "all"}
    killed = start(stop_at=whole.steps[5], **secrets)
    assert f"saving to {cloud.url}/runs/" in killed.stderr
    assert (tmp_path / "machine" / ".detrain" / "inst.file").exists() and not (tmp_path / "machine" / "s3:").exists()
    stopped = start(stop_at=whole.steps[8], how="term-all", **secrets)
    assert stopped.resumed and stopped.steps in (whole.steps[2:9], whole.steps[4:9])
    assert stopped.status == -signal.SIGTERM and "saved at step 9" in stopped.stderr
    last = start(**secrets)
    assert (last.steps, last.result) == (whole.steps[9:], whole.result)
    assert not (killed.warnings or stopped.warnings or last.warnings or "waiting" in last.stderr)
    numbers = [int(found[1]) for key in cloud.objects() if (found := re.search(r"(\d{8})\.rank0\.json", key))]
    if stopped.steps == whole.steps[2:9] and 2 in numbers:  # Killed before its commit, so left for `prune`.
        numbers.remove(2)
    assert len(numbers) == 1
    assert all(map(is_stub, (tmp_path / "machine").rglob("*.safetensors"))), "a finished run fills the spool"
    kept = [cloud.do("GET", key) for key in cloud.objects()]
    kept += [path.read_bytes() for path in (tmp_path / "machine").rglob("*") if path.is_file()]
    kept += [each.stderr.encode() for each in (killed, stopped, last)]
    assert not [secret for secret in (SECRET, TOKEN, KEY_ID) if any(secret.encode() in data for data in kept)]
    assert not start(stop_at=whole.steps[0]).resumed, "a finished run was resumed"


def test_a_paused_machine_loses_the_run_and_says_so(cloud, start, whole, tmp_path):
    variables = environment(**cloud.variables, DETRAIN_EVERY="2steps", DETRAIN_LEASE=2, FREEZE=7)
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(PYTHON, cwd=project(tmp_path / "paused", SCRIPT), env=variables, **pipes) as paused:
        try:
            assert os.WIFSTOPPED(os.waitpid(paused.pid, os.WUNTRACED)[1])
            assert start(stop_at=whole.steps[8], how="term").resumed
        finally:
            paused.send_signal(signal.SIGCONT)
        assert "has taken over" in paused.communicate()[1]
    assert start().steps == whole.steps[9:]


def test_training_outlasts_an_outage_and_its_end_waits_for_the_bucket(cloud, start, whole, laptop):
    refused = []

    def outage(method, path):
        if refused or ".safetensors" in path:
            refused.append(path)
            return refusal(503, "ServiceUnavailable") if len(refused) < 45 else None

    cloud.proxy.fault = outage
    run = start(DETRAIN_LEASE=1)
    assert (run.status, run.result) == (0, whole.result) and len(refused) >= 45
    assert "503 ServiceUnavailable" in run.warnings[0] and "training goes on" in run.warnings[0]
    assert "finished" in laptop("checkpoints", "show", "--check")


def test_ranks_go_on_and_a_checkpoint_can_be_named_by_its_url(cloud, start, tmp_path):
    options = {"script": f"{ENGINES}/plain", "command": ranks(2), "every": 5}
    whole = reference(project(tmp_path / "whole", options["script"]), command=ranks(2))
    stopped = start(stop_at=whole.steps[11], how="term", **options)
    step = int(re.search(r"saved at step (\d+)", stopped.stderr)[1])
    url = re.search(r"saving to (\S+)", stopped.stderr)[1]
    last = start(**options, CKPT_DIR=f"{cloud.url}/another", DETRAIN_RESUME=url)
    assert (last.steps, last.result) == (whole.steps[step:], whole.result) and not last.warnings, last.stderr


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("hdfs://name/runs", "cannot be kept at a hdfs:// URL"),
        (f"s3://user:{SECRET}@runs/one", "give credentials by its variables"),
        ("s3://no-such-bucket/one", "does not exist"),
    ],
)
def test_a_url_that_cannot_be_used_is_one_line_before_training(start, url, complaint):
    if "no-such" in url and "TEST_S3_PORT" in os.environ:
        pytest.skip("SeaweedFS makes a bucket at the first write")
    run = start(CKPT_DIR=url)
    assert (run.status, run.steps) == (2, []) and SECRET not in run.stderr
    assert complaint in run.stderr and len(run.stderr.splitlines()) == 1


def test_a_missing_extra_is_named(laptop, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore", None)
    assert "detrain-rewrite[cloud]" in laptop("checkpoints", "list", status=2)


def test_credentials_region_and_endpoint_may_come_from_a_profile(cloud, laptop, tmp_path, monkeypatch):
    settings = f"aws_access_key_id={KEY_ID}\naws_secret_access_key={SECRET}\nregion=us-east-1\n"
    (tmp_path / "config").write_text(f"[profile mine]\n{settings}endpoint_url={cloud.endpoint}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "mine")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    assert f"there are no runs in {cloud.url}" in laptop("checkpoints", "list")


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_clouds_are_reached_by_their_own_variables(cloud, laptop, tmp_path, monkeypatch, scheme):
    account = {"gcs_base_url": cloud.endpoint, "disable_oauth": True}
    account |= {"client_email": "", "private_key": "", "private_key_id": ""}
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    connection = f"AccountName=madeup;SharedAccessSignature=sv=1&sig={TOKEN};BlobEndpoint={cloud.endpoint}/madeup"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    monkeypatch.setenv("CKPT_DIR", f"{scheme}://runs/one")
    paths = []
    cloud.proxy.fault = lambda method, path: paths.append(path) or refusal(403, "AuthenticationFailed")
    said = laptop("checkpoints", "list", status=2)
    assert f"{scheme}://runs/one refused the credentials" in said and TOKEN not in said
    assert "/runs" in paths[0] and (TOKEN in paths[0]) == (scheme == "az")


def test_the_commands_work_on_a_url_with_no_project(cloud, start, whole, laptop, monkeypatch):
    url = re.search(r"saving to (\S+)", start(stop_at=whole.steps[8], how="term").stderr)[1]
    name = url.removeprefix(f"{cloud.url}/")
    cloud.do("PUT", f"{name}/objects/0123456789ab.left-by-a-kill", bytes(5000))
    cloud.do("POST", f"{name}/objects/0123456789ab.half?uploads")
    cloud.do("PUT", f"{name}/notes.txt", b"the user's")

    assert "can be resumed from step 9" in laptop("status")
    listed = json.loads(laptop("checkpoints", "list", "--json"))
    assert listed["folder"] == cloud.url and len(listed["runs"][0]["checkpoints"]) > 1
    newest = listed["runs"][0]["checkpoints"][0]["path"]
    assert newest.startswith(url)
    report = examine(Path.cwd(), limit=1, names=())
    assert report["checkpoint_folder"]["path"] == cloud.url and report["checkpoint_folder"]["writable"]
    before = cloud.objects()
    assert "2 abandoned uploads" in laptop("checkpoints", "prune", "--dry-run") and cloud.objects() == before
    assert "2 abandoned uploads" in laptop("checkpoints", "prune")
    assert b"<Upload>" not in request("GET", f"/{cloud.name}?uploads")[2]
    assert not cloud.traffic("GET", ".safetensors")
    with monkeypatch.context() as patch:
        patch.delenv("CKPT_DIR")
        assert "every checksum holds" in laptop("checkpoints", "show", "--check", newest)

    assert start().steps == whole.steps[9:]
    assert "removed the run" in laptop("checkpoints", "prune", "--finished")
    assert cloud.objects() == [f"{name}/notes.txt"]
    cloud.proxy.fault = lambda method, path: refusal(400, "ExpiredToken")
    assert "have expired" in examine(Path.cwd(), limit=1, names=())["problems"][0]["problem"]


def test_a_finished_run_leaves_its_models_in_the_bucket_until_pruned_by_name(cloud, start, tmp_path, monkeypatch):
    ending = "from rewriter import runtime\n(runtime.model_folder() / 'last.txt').write_text('weights')\n"
    script = (ROOT / SCRIPT).read_text().replace("        done += 1", "        open('log.txt', 'w').write(str(weight))")
    assert start(script + ending, every=5).status == 0
    [model] = [key for key in cloud.objects() if key.endswith("/models/last.txt")]
    assert cloud.do("GET", model) == b"weights"
    monkeypatch.chdir(tmp_path / "machine")
    assert main(["checkpoints", "prune", "--finished"]) == 0
    assert [key for key in cloud.objects() if not key.endswith("index.json")] == [model]
    assert not list(Path().rglob("*.safetensors")) and not list(Path().rglob("journal"))
    assert main(["checkpoints", "prune", "--finished", "--models"]) == 0
    assert not cloud.objects() and not list(Path().rglob("last.txt"))
