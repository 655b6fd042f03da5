"""Notebooks in a real Jupyter kernel, on 127.0.0.1, and what their users do to them."""

import queue
import sys
import textwrap
import threading
import time

import nbformat
import pytest
from buckets import cloud_for
from harness import assert_resumes, project, train
from jupyter_client import KernelManager
from notebooks import DATA, LOAD, LOOP, RESULT, Shell, assert_goes_on, reference

from rewriter.store import list_runs

pytestmark = pytest.mark.libraries
PLAIN = [LOAD, DATA, LOOP, RESULT]


class Kernel(Shell):
    """ipykernel. `report` writes past it, and what the front end is sent is added to the same files."""

    def _start(self, variables, streams):
        self.manager = KernelManager(ip="127.0.0.1", connection_file=str(self.folder / f".kernel-{id(self)}.json"))
        self.manager.kernel_spec.argv[:1] = [sys.executable]
        arguments = ["--IPKernelApp.capture_fd_output=False"]
        self.manager.start_kernel(cwd=str(self.folder), env=variables, extra_arguments=arguments, **streams)
        self._client, self.shown = self.manager.client(), []
        self._client.start_channels()
        self._client.wait_for_ready(120)

    def _execute(self, cell):
        request, error = self._client.execute(cell, stop_on_error=False), ""
        deadline = time.monotonic() + 240
        while time.monotonic() < deadline:
            try:
                message = self._client.get_iopub_msg(timeout=0.2)
            except queue.Empty:
                if self.manager.is_alive():
                    continue
                return "died"
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                print(content["text"], end="", file=self._files[content["name"] == "stderr"], flush=True)
            elif kind == "error":
                error = content["ename"]
                print(*content["traceback"], sep="\n", file=self._files[0], flush=True)
            elif kind in ("display_data", "execute_result"):
                self.shown.append(content["data"])
            elif content.get("execution_state") == "idle" and message["parent_header"].get("msg_id") == request:
                return error
        raise TimeoutError(cell)

    def _shut_down(self):
        self._client.stop_channels()
        self.manager.shutdown_wait_time = 60
        self.manager.shutdown_kernel(now=not self.manager.is_alive())


def states(folder):
    return [run.record["state"] for run in list_runs(folder / ".detrain")]


def indented(text):
    return textwrap.indent(text, "    ")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return reference(Kernel, tmp_path_factory.mktemp("whole"), PLAIN)


FUNCTION = f"def train():\n    global w{indented(LOOP)}    return len(losses)"
EPOCH = """
def one_epoch():
    global w
    for rows in np.random.permutation(64).reshape(8, 8):
        gradient = x[rows].T @ (x[rows] @ w - 1) / 8
        w -= 0.1 * gradient
        losses.append(float(gradient.sum()))
        report.step(w)
"""
SHAPES = {
    "a loop": [LOOP],
    "all in one cell": [DATA + LOOP],
    "%%time": ["%%time" + LOOP],
    "%%capture and %%time": ["%%capture --no-stderr\n%%time" + LOOP],
    "%time of a function from %%time": ["%%time\n" + FUNCTION, "n = %time train()\nassert n == 24"],
    "%time in the loop": [EPOCH, "for epoch in range(3):\n    %time one_epoch()\n    !echo {epoch} > /dev/null"],
    "a class": [
        EPOCH,
        "class Trainer:\n    def go(self, n):\n        for self.epoch in range(n):\n            one_epoch()",
        "trainer = Trainer()",
        "trainer.go(3)",
    ],
    "while and break": [
        EPOCH,
        "epoch = 0\nwhile True:\n    one_epoch()\n    epoch += 1\n    if epoch == 3:\n        break",
    ],
    "await around": ["import asyncio", f"await asyncio.sleep(0){LOOP}await asyncio.sleep(0)"],
    "tqdm": ["from tqdm.auto import tqdm", LOOP.replace("range(3)", "tqdm(range(3))")],
    "widgets": [
        "import ipywidgets\nrate, bar = ipywidgets.FloatSlider(0.1), ipywidgets.IntProgress()",
        "shown = display(bar, display_id=True)",
        LOOP.replace("0.1", "rate.value") + "        bar.value += 1\n        shown.update(bar)\nassert bar.value == 24",
    ],
    "history of outputs": ["3", "x.shape", LOOP.replace("range(3)", "range(len(_) + 1)") + "w"],
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_cell_goes_on_after_a_death_and_after_the_stop_button(tmp_path, whole, shape):
    cells = [LOAD, *([] if DATA in SHAPES[shape][0] else [DATA]), *SHAPES[shape], RESULT]
    assert assert_goes_on(Kernel, tmp_path, cells, kill=12, stop=19, again=2).result == whole.result


TORCH = [
    "import report, torch\nfrom torch import nn\nfrom torch.utils.data import DataLoader, TensorDataset",
    "data = TensorDataset(torch.randn(64, 4), torch.randn(64, 1))",
    "loader = DataLoader(data, 8, shuffle=True, num_workers=WORKERS)",
    """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))

        def forward(self, x):
            return self.layers(x)
    """,
    """
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    """,
    """
    for epoch in range(3):
        model.train()
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
            report.step(loss)
        schedule.step()
    """,
    "report.result(model, optimizer)",
]


def test_torch(tmp_path):
    assert_goes_on(Kernel, tmp_path, [LOAD, "WORKERS = 0", *TORCH], kill=12, stop=19, again=2)


def test_the_real_stop_button_also_reaches_the_workers(tmp_path):
    cells = [LOAD, "WORKERS = 2", *TORCH]
    cells[-2] = cells[-2].replace("report.step(loss)", "report.step(loss); wait()")
    wait = """
    import os, time

    def wait():
        if epoch and os.path.exists("slow"):
            os.remove("slow")
            time.sleep(3)
    """
    cells.insert(1, wait)
    whole = reference(Kernel, tmp_path / "whole", cells)
    with Kernel(tmp_path / "broken") as kernel:

        def press():
            while (kernel.folder / "slow").exists():
                time.sleep(0.05)
            kernel.manager.interrupt_kernel()

        (kernel.folder / "slow").touch()
        threading.Thread(target=press, daemon=True).start()
        first = kernel.run(*cells, error="KeyboardInterrupt")
        kernel.run("model.eval()\nmodel(torch.randn(3, 4))")
        second = kernel.run(*cells[-2:])
    assert second.resumed and not second.warnings, second.stderr
    assert (first.steps + second.steps, second.result) == (whole.steps, whole.result)


def test_keras_fit(tmp_path):
    cells = [
        LOAD,
        "import keras, numpy as np, report\nx, y = np.random.randn(64, 4), np.random.randn(64, 1)",
        """
        model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        each_step = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: report.step(model.weights))
        """,
        "%%time\nhistory = model.fit(x, y, batch_size=8, epochs=3, callbacks=[each_step], verbose=0)",
        "report.result(model.get_weights(), history.history)",
    ]
    assert_goes_on(Kernel, tmp_path, cells, kill=12, stop=19, again=2)


def test_a_graph_that_made_its_variables(tmp_path):
    set_up = """
    import keras, numpy as np, report, tensorflow as tf
    data = tf.data.Dataset.from_tensor_slices(np.random.randn(64, 4).astype("f")).shuffle(64).batch(8)
    model = keras.Sequential([keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
    optimizer = keras.optimizers.Adam()

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - 1) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss
    """
    loop = "for epoch in range(3):\n    for x in data:\n        report.step(step(x))"
    assert_goes_on(
        Kernel, tmp_path, [LOAD, set_up, loop, "report.result(model.get_weights())"], kill=12, stop=19, again=2
    )


def test_a_loop_of_a_library(tmp_path):
    set_up = """
    import lightgbm, numpy as np, report
    x = np.random.randn(200, 4)
    each_step = lambda env: report.step(env.model.predict(x))
    """
    loop = """
    data = lightgbm.Dataset(x, x[:, 0])
    booster = lightgbm.train({"verbose": -1, "num_threads": 1}, data, 24, callbacks=[each_step])
    """
    assert_goes_on(
        Kernel, tmp_path, [LOAD, set_up, loop, "report.result(booster.predict(x))"], kill=12, stop=19, again=2
    )


def test_a_study_with_a_random_name(tmp_path):
    set_up = """
    import optuna, report
    study = optuna.create_study()

    def objective(trial):
        report.step(value := trial.suggest_float("x", 0, 1))
        return value
    """
    cells = [LOAD, set_up, "study.optimize(objective, n_trials=24)", "report.result(study.best_value)"]
    assert_goes_on(Kernel, tmp_path, cells, kill=12, stop=19, again=2)


def test_a_callback_that_leads_to_the_shell(tmp_path):
    set_up = """
    import report, stable_baselines3 as sb

    class Report(sb.common.callbacks.BaseCallback):
        def _on_step(self):
            report.step(self.locals["new_obs"], self.model.policy)
            return True

    model = sb.DQN("MlpPolicy", "CartPole-v1", learning_starts=4, train_freq=1, buffer_size=100, batch_size=4)
    """
    cells = [LOAD, set_up, "model.learn(24, callback=Report())", "report.result(model.policy)"]
    assert_goes_on(Kernel, tmp_path, cells, kill=12, stop=19, again=2)


def test_lightning_fit(tmp_path):
    module = """
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
            self.log("loss", loss)
            report.step(loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    model = Module()
    trainer = lightning.Trainer(max_epochs=3, enable_progress_bar=False, logger=False, enable_checkpointing=False)
    """
    cells = [LOAD, "WORKERS = 0", *TORCH[:4], module, "trainer.fit(model, loader)", "report.result(model)"]
    assert_goes_on(Kernel, tmp_path, cells, kill=12, stop=19, again=2, STOPS_BY="SystemExit")


def test_plots(tmp_path):
    live = LOOP + "    axes.plot(losses)\n    display(figure)\nplt.plot(losses);"
    cells = [
        LOAD,
        DATA,
        "import matplotlib.pyplot as plt\nplt.plot(x)\nplt.show()",
        "figure, axes = plt.subplots()",
        live,
    ]
    assert_goes_on(Kernel, tmp_path, [*cells, "report.result(w, len(axes.lines))"], kill=12, stop=19, again=2)


TOOLS = f"import numpy as np, report\ncalls = [0]\n\ndef train(x, w, losses):\n    calls[0] += 1{indented(LOOP)}"
SCRIPT = f"{DATA}{LOOP}{RESULT}\n"


@pytest.mark.parametrize(
    "cells",
    [
        ["from tools import train", "train(x, w, losses)"],
        ["import tools\ntools.train(x, w, losses)"],
        ["%run tools.py", "train(x, w, losses)"],
        ["%load_ext autoreload\n%autoreload 2", "import tools", "tools.train(x, w, losses)"],
    ],
    ids=["from", "import", "run", "autoreload"],
)
def test_an_imported_function(tmp_path, whole, cells):
    options = {"kill": 12, "stop": 19, "again": 2, "files": {"tools.py": TOOLS}}
    assert assert_goes_on(Kernel, tmp_path, [LOAD, DATA, *cells, RESULT], **options).result == whole.result


@pytest.mark.parametrize(("load", "instrument"), [(True, False), (True, True), (False, True)])
def test_run_works_each_time(tmp_path, whole, load, instrument):
    script = SCRIPT.replace("range(3)", "range(settings.epochs.pop())").replace("report\n", "report, settings\n", 1)
    (tmp_path / "settings.py").write_text("epochs = [3]\n")
    project(tmp_path, script, instrument=instrument)
    first = [LOAD] * load
    with Kernel(tmp_path, PYTHONHASHSEED=0) as kernel:
        twice = kernel.run(*first, "for _ in range(2):\n    %run train.py", "assert len(losses) == 24")
        assert (twice.steps, twice.result, twice.warnings) == (whole.steps * 2, whole.result * 2, [])
        kernel.run("%run train.py", stop_at=whole.steps[11])
    with Kernel(tmp_path, PYTHONHASHSEED=0) as kernel:
        second = kernel.run(*first, "%run train.py", stop_at=whole.steps[18], how="int")
        assert second.resumed and second.steps == whole.steps[-len(second.steps) - 5 : 19]
        third = kernel.run("%run train.py")
        assert (third.steps, third.result) == (whole.steps[19:], whole.result)
    assert states(tmp_path) == ["finished"] * 3


SECOND = LOOP.replace("0.1", "0.01").replace("range(3)", "range(2)")


def test_two_training_cells_that_share_a_log(tmp_path):
    logging = "        with open('log.txt', 'a') as log:\n            print(w.sum(), file=log)\n"
    cells = [LOAD, DATA, LOOP + logging, "noise = np.random.rand()", SECOND + logging, RESULT]
    whole = assert_goes_on(Kernel, tmp_path, cells, kill=36, stop=38, again=2, warns=True)
    assert len(whole.steps) == 40
    assert (tmp_path / "broken/log.txt").read_text() == (tmp_path / "whole/log.txt").read_text()


def test_two_training_cells_that_overwrite_one_file(tmp_path):
    keep = "    np.save('best.npy', w)\n"
    cells = [LOAD, DATA, LOOP + keep, "w = np.load('best.npy')", SECOND + keep, RESULT]
    assert_goes_on(Kernel, tmp_path, cells, kill=36, stop=38, again=2)


def test_the_files_of_one_cell(tmp_path):
    cell = (
        "import os\nos.mkdir('out')\nlog = open('out/log.txt', 'w')" + LOOP + "        print(w, file=log)\nlog.close()"
    )
    assert_goes_on(Kernel, tmp_path, [LOAD, DATA, cell, RESULT], kill=12, stop=19, again=2)
    assert (tmp_path / "broken/out/log.txt").read_text() == (tmp_path / "whole/out/log.txt").read_text()


def test_a_finished_cell_is_restored_after_a_death_and_trains_anew_after_a_shutdown(tmp_path, whole):
    with Kernel(tmp_path) as kernel:
        kernel.run(*PLAIN, "import os; os.kill(os.getpid(), 9)", error="died")
    with Kernel(tmp_path) as kernel:
        restored = kernel.run(*PLAIN)
        assert (restored.steps, restored.result) == ([], whole.result)
        more = kernel.run(LOOP)
        assert len(more.steps) == 24 and not {*more.steps} & {*whole.steps}, "a second run of the cell trains on"
    with Kernel(tmp_path) as kernel:
        assert kernel.run(*PLAIN).steps == whole.steps
        assert kernel.run(*PLAIN).steps == whole.steps, "run all, in the same kernel"


def test_run_all_after_the_stop_button_and_after_a_reload(tmp_path, whole):
    with Kernel(tmp_path) as kernel:
        kernel.run(*PLAIN, stop_at=whole.steps[6], how="int")
        assert kernel.run(*PLAIN, stop_at=whole.steps[12], how="int").steps == whole.steps[7:13]
        last = kernel.run("%reload_ext rewriter", *PLAIN[1:])
        assert (last.steps, last.result) == (whole.steps[13:], whole.result)
        off = kernel.run("%unload_ext rewriter", FUNCTION, "%time train()", "assert '_detrain' not in globals()")
        assert len(off.steps) == 24 and "detrain" not in off.stderr


RATE = [
    LOAD,
    DATA,
    "rate = 0.1",
    "def scaled(g):\n    return rate * g",
    LOOP.replace("0.1 * gradient", "scaled(gradient)"),
    RESULT,
]


@pytest.mark.parametrize(
    ("index", "edit", "reason"),
    [
        (2, "rate = 0.2", "`rate` differed"),
        (3, RATE[3].replace("rate *", "2 * rate *"), "`scaled` differed"),
        (1, DATA.replace("zeros", "ones"), "`w` differed"),
        (2, "rate = 0.1\nnp.random.rand()", "the random numbers of numpy differed"),
        (2, "rate = 0.1\nnp.set_printoptions(3)", "the settings of libraries differed"),
        (4, RATE[4].replace("- 1", "- 2"), "the cell was edited"),
    ],
)
def test_an_edit_that_matters_starts_a_new_run_and_keeps_the_old(tmp_path, whole, index, edit, reason):
    with Kernel(tmp_path) as kernel:
        kernel.run(*RATE, stop_at=whole.steps[11], how="int")
    with Kernel(tmp_path) as kernel:
        edited = kernel.run(*RATE[:index], edit, *RATE[index + 1 :])
        assert len(edited.steps) == 24 and reason in edited.stderr and not edited.resumed
    with Kernel(tmp_path) as kernel:
        assert kernel.run(*RATE).steps == whole.steps[12:]


def test_other_edits_and_another_order_do_not_count(tmp_path, whole):
    with Kernel(tmp_path) as kernel:
        detours = ["rate = 5", "def scaled(g):\n    return g", "import time\nbig = np.ones(9) * time.time()", "x.shape"]
        kernel.run(*RATE[:2], *detours, RATE[3], RATE[2], RATE[3], *RATE[4:], stop_at=whole.steps[11], how="int")
    with Kernel(tmp_path) as kernel:
        last = kernel.run(*RATE[:4], f"# A comment.\nimport os{RATE[4]}print('done')", RESULT)
    assert (last.steps, last.result) == (whole.steps[12:], whole.result)


def test_a_cell_that_seeds_and_builds_for_itself_resumes_whatever_came_before(tmp_path):
    cell = "np.random.seed(1)\nw = np.random.randn(4)\nlosses = []\ntrain()"
    cells = [DATA.replace("x, w", "np.random.seed(0)\nx, w"), FUNCTION, LOAD, cell, RESULT]  # We are loaded late, too.
    unbroken = reference(Kernel, tmp_path / "whole", cells)
    with Kernel(tmp_path / "broken") as kernel:
        kernel.run(*cells)
        kernel.run(cell, stop_at=unbroken.steps[11], how="int")
    with Kernel(tmp_path / "broken") as kernel:
        last = kernel.run(*cells)
    assert (last.steps, last.result) == (unbroken.steps[12:], unbroken.result)


def test_runs_leave_nothing_behind(tmp_path):
    count = """
    import gc, os, sys, threading
    gc.collect()
    print("@result", len(os.listdir("/dev/fd")) + threading.active_count() + len(sys.meta_path))
    """
    with Kernel(tmp_path) as kernel:
        before = kernel.run(*PLAIN[:3], count)
        after = kernel.run(*[LOOP] * 5, "import weakref\nref = weakref.ref(w)\ndel w", count, "assert ref() is None")
    assert before.result == after.result and len(after.steps) == 120


def test_a_change_after_the_stop_is_kept_and_the_remedy_works(tmp_path, whole):
    with Kernel(tmp_path) as kernel:
        kernel.run(*RATE, stop_at=whole.steps[11], how="int")
        changed = kernel.run("w *= 0.5", RATE[4], "assert len(losses) == 36")
        assert "`w` has been changed since it stopped" in changed.stderr
        assert kernel.run(*RATE).steps == whole.steps[12:]


def test_the_remedy_for_a_stray_draw(tmp_path, whole):
    with Kernel(tmp_path) as kernel:
        kernel.run(LOAD, DATA, LOOP, stop_at=whole.steps[11], how="int")
    with Kernel(tmp_path) as kernel:
        new = kernel.run(LOAD, DATA, "np.random.rand()", LOOP + "1 / 0", error="ZeroDivisionError")
        forced = kernel.run(new.stderr.split("goes on with ")[1].splitlines()[0], LOOP, RESULT)
        assert (forced.steps, forced.result) == (whole.steps[12:], whole.result)
        assert "the random numbers of numpy differed" in forced.stderr
        assert len(kernel.run(LOOP).steps) == 24


def test_an_exception_shows_the_users_lines_and_the_cell_goes_on(tmp_path, whole):
    with Kernel(tmp_path) as kernel:
        crashed = kernel.run(LOAD, DATA, FUNCTION, "%%time\ntrain()", stop_at=whole.steps[11], how="crash")
        assert "report.step(w)" in crashed.stdout and "train()" in crashed.stdout
        stopped = kernel.run("%%time\ntrain()", stop_at=whole.steps[18], how="int")
        assert stopped.steps == whole.steps[10:19] and "for rows in np.random" in stopped.stdout
        assert "_detrain" not in crashed.stdout + stopped.stdout
        assert "rewriter/" not in crashed.stdout + stopped.stdout
        kernel.run("assert '_detrain' not in train.__code__.co_names")
        last = kernel.run("%%time\ntrain()\n", RESULT)
        assert (last.steps, last.result, kernel.shown) == (whole.steps[19:], whole.result, [{"text/plain": "24"}])


def test_a_mistake_below_the_loop_does_not_cost_the_training(tmp_path, whole):
    with Kernel(tmp_path) as kernel:
        kernel.run(LOAD, DATA, LOOP + "print(loses)", error="NameError")
        mended = kernel.run(LOOP + "print(losses)", RESULT)
    assert (mended.steps, mended.result) == ([], whole.result)


def test_two_notebooks_in_a_folder_and_two_kernels_on_a_notebook(tmp_path, whole):
    for name in ("a.ipynb", "b.ipynb"):
        (tmp_path / name).write_text("{}")
    with Kernel(tmp_path, JPY_SESSION_NAME="a.ipynb") as kernel:
        kernel.run(*PLAIN, stop_at=whole.steps[11], how="int")
    with Kernel(tmp_path, JPY_SESSION_NAME="b.ipynb") as kernel:
        assert kernel.run(*PLAIN).steps == whole.steps
    with Kernel(tmp_path, JPY_SESSION_NAME="a.ipynb") as one, Kernel(tmp_path, JPY_SESSION_NAME="a.ipynb") as other:
        assert one.run(*PLAIN).steps == whole.steps[12:]
        assert other.run(*PLAIN).steps == whole.steps


@pytest.mark.parametrize(
    ("cells", "said"),
    [
        (["import asyncio", LOOP + "        await asyncio.sleep(0)"], "coroutine [not-saved]"),
        (["log = open('log.txt', 'a')", LOOP + "        print(w, file=log)"], "`log` holds a file"),
        (["import logging\nlogging.basicConfig(filename='log.txt')", LOOP], "`logging` holds a file"),
        (["words = list(set('abc'))", LOOP + "        words[0]"], "[hash-seed]"),
        (["%%writefile a.py" + LOOP, "%run -i a.py"], "leave out the -i"),
        (
            [
                "%%writefile b.py\n" + TOOLS,
                "import b",
                "%%writefile b.py\n\n" + TOOLS.replace("3", "4"),
                "b.train(x, w, [])",
            ],
            "edited since",
        ),
        (["%env DETRAIN_SEED=1", LOOP], "the seed stays 42"),
    ],
)
def test_what_cannot_be_exact_is_named(tmp_path, whole, cells, said):
    with Kernel(tmp_path) as kernel:
        output = kernel.run(LOAD, DATA, *cells)
    assert output.steps == whole.steps and said in output.stderr, output.stderr


def test_a_bad_setting_stops_the_cell_and_not_the_kernel(tmp_path, whole):
    with Kernel(tmp_path) as kernel:
        refused = kernel.run(LOAD, DATA, "%env DETRAIN_EVERY=soon", LOOP, error="Stop")
        assert "detrain: error: DETRAIN_EVERY" in refused.stderr and not refused.steps
        assert kernel.run("%env DETRAIN_EVERY=5m", LOOP).steps == whole.steps


def test_a_headless_run(tmp_path, whole):
    cells = [nbformat.v4.new_code_cell(cell) for cell in (*PLAIN[:3], "open('w', 'w').write(w.tobytes().hex())")]
    command = [sys.executable, "-c", "from nbclient.cli import main; main()", "book.ipynb"]
    for folder in (tmp_path / "whole", tmp_path / "broken"):
        folder.mkdir()
        nbformat.write(nbformat.v4.new_notebook(cells=cells), folder / "book.ipynb")
    assert train(tmp_path / "whole", command=command).status == 0
    assert train(tmp_path / "broken", command=command, stop_at=whole.steps[16]).status != 0
    assert train(tmp_path / "broken", command=command, stop_at=whole.steps[2]).status == 0, "it started from zero"
    assert (tmp_path / "broken/w").read_text() == (tmp_path / "whole/w").read_text()
    assert states(tmp_path / "broken") == ["finished"]


def test_a_bucket(tmp_path, monkeypatch):
    with cloud_for(monkeypatch) as cloud:
        cells, variables = [LOAD, DATA, LOOP, SECOND, RESULT], cloud.variables | {"DETRAIN_LEASE": 1}
        with Kernel(tmp_path / "one", **variables) as kernel:
            unbroken = kernel.run(*cells)
        with Kernel(tmp_path / "two", **variables) as kernel:
            assert kernel.run(*cells, stop_at=unbroken.steps[29], how="int").steps == unbroken.steps[:30]
            assert kernel.run(SECOND, stop_at=unbroken.steps[33], how="int").steps == unbroken.steps[30:34]
        with Kernel(tmp_path / "three", **variables) as kernel:
            last = kernel.run(*cells)
    assert (last.steps, last.result) == (unbroken.steps[34:], unbroken.result)


def test_a_second_press_does_not_wait(tmp_path, whole):
    stuck = LOOP + "        if len(losses) == 12 and os.path.exists('stuck'):\n            press_twice()"
    press = """
    import os, signal, time

    def press_twice():
        for _ in range(2):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.1)
    """
    (tmp_path / "stuck").touch()
    with Kernel(tmp_path) as kernel:
        first = kernel.run(LOAD, DATA, press, stuck, error="KeyboardInterrupt")
        assert "saved at step" not in first.stderr
        (tmp_path / "stuck").unlink()
        last = kernel.run(stuck, RESULT)
    assert (last.steps, last.result) == (whole.steps[10:], whole.result) and "matched" in last.stderr


def test_a_comment_names_a_loop(tmp_path):
    cells = [
        LOAD,
        "import report\nseen = []",
        "for i in range(24):  # detrain: loop\n    seen.append(i)\n    report.step(i)",
    ]
    assert_goes_on(Kernel, tmp_path, [*cells, "report.result(seen)"], kill=12, stop=19, again=2)


def test_a_cache_that_holds_what_a_rewind_drops_stops_the_cell(tmp_path):
    cached = """
    import functools
    state = {}

    @functools.cache
    def momentum():
        return state.setdefault("momentum", np.zeros(4))
    """
    loop = LOOP + "        momentum()[:] += gradient\n"
    with Kernel(tmp_path) as kernel:
        unbroken = kernel.run(LOAD, DATA, cached, loop, "report.result(state)")
        kernel.run(LOAD, DATA, cached, loop, stop_at=unbroken.steps[11], how="int")
        assert "still uses an old part of `" in kernel.run(loop, error="Stop").stderr
    with Kernel(tmp_path) as kernel:
        last = kernel.run(LOAD, DATA, cached, loop, "report.result(state)")
    assert (last.steps, last.result) == (unbroken.steps[12:], unbroken.result)


def test_a_failure_to_read_the_state_does_not_keep_a_cell_from_training(tmp_path, whole):
    odd = (
        "import rewriter.runtime\nclass Odd: pass\nodd = Odd()\nrewriter.runtime.register(Odd, lambda _: 1 / 0, print)"
    )
    with Kernel(tmp_path) as kernel:
        output = kernel.run(LOAD, DATA, odd, LOOP + "        odd")
        assert output.steps == whole.steps and "ZeroDivisionError" in output.warnings[0]
        assert "new run" in kernel.run(LOOP).stderr


def test_ipython_runs_a_script(tmp_path):
    command = [sys.executable, "-m", "IPython", "train.py"]
    assert_resumes(tmp_path, SCRIPT, [12], command=command, PYTHONHASHSEED=0, IPYTHONDIR=tmp_path / "ipython")
