"""Each script marks the lines that must be wrapped with `# <`, and those found but not resumable with `# !`."""

import re
import textwrap
from pathlib import Path

import pytest

from rewriter.cli.main import main
from rewriter.source.plan import survey
from rewriter.source.signs import RULES


def check(folder, **files):
    expected = set()
    for name, text in files.items():
        path = folder / f"{name.replace('__', '/').replace('/init', '/__init__')}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(text))
        marks = enumerate(re.search("# ([<!])$", line) for line in path.read_text().split("\n"))
        expected |= {(path.name, index + 1, mark[1]) for index, mark in marks if mark}
    findings = survey(folder / "train.py", root=folder).findings
    assert {(one.file.name, one.site.line, "!" if one.obstacle else "<") for one in findings} == expected
    return findings


def in_a_loop(body, mark):
    body = textwrap.indent(body, "    ")
    return f"import numpy as np, torch, jax, optax, tensorflow as tf\nfor t in range(9):  {mark}\n{body}\n"


UPDATES = {
    "optimizer-step": [
        "optimizer.step()",
        "self.opt_G.step()",
        "o = torch.optim.Adam(ps)\no.step()",
        "for o in (opt_a, opt_b):\n    o.zero_grad()\nfor opt in (opt_a, opt_b):\n    opt.step()",
        "for optimizer in optimizers:\n    optimizer.step()",
        "for name in nets:\n    optimizers[name].step()",
        "optimizer.update(params, grads)",
        "import schedulefree\noptimizer = schedulefree.AdamWScheduleFree(ps)\noptimizer.step()",
        "xm.optimizer_step(o)",
        "from flax import nnx\no = nnx.Optimizer(m, tx)\no.update(g)",
        "for micro in range(4):\n    loss.backward()\noptimizer.step()",
    ],
    "scaler-step": ["scaler.step(o)", "loss_scaler(loss, optimizer)"],
    "step-after-backward": ["engine.backward(loss)\nengine.step()", "loss.backward()\no.step()"],
    "apply-gradients": ["o.apply_gradients(zip(g, v))", "optimizer.minimize(f, v)", "optimizer.apply(g, v)"],
    "agent-update": [
        "agent.update(batch, t)",
        "self.policy.update_parameters(memory, 256)",
        "self.agent.train(buffer, 256)",
        "a = brain.pick(s)\ns = world.step(a)\nbrain.learn()",
        "s = world.step(ppo.act(s).cpu().numpy())\nppo.update()",
        "a, logp = ppo.act(s)\ns = world.step(int(a))\nppo.update()",
    ],
    "table-update": [
        "m[s, a] += k * (r + c * m[u].max() - m[s, a])",
        "m[s][a] = (1 - k) * m[s][a] + k * (r + c * max(m[u]))",
        "o = m[s, a]\nz = np.max(m[u])\nn = (1 - k) * o + k * (r + c * z)\nm[s, a] = n",
        "o = m.get((s, a), 0)\nm[s, a] = o + k * (r + max(m.get((u, c), 0) for c in acts) - o)",
        "z = r + c * m[u] - m[s]\nm[s] += z * k",
        "z = r + c * m[u] - m[s]\ne[s] += 1\nm += k * z * e",
        "m = m.at[s, a].add(k * (r + m[u].max() - m[s, a]))",
        "d = x.T @ (x @ m['a'])\nfor key in m:\n    m[key] -= k * d[key]",
        "a = np.argmax(m)\nm[a] += (pull(a) - m[a]) / c[a]",
    ],
    "feedback-update": [
        "e = r - np.dot(a[u], c[i])\na[u] += k * (e * c[i] - z * a[u])",
        "h = np.tanh(x * a) - o\na = a - k * (h * x).mean()",
        "e = 1 / (1 + np.exp((m[i] * m[j]).sum(1)))\nnp.add.at(m, i, k * e[:, None] * m[j])",
        "e = (m[i] * m[j]).sum(1) - o\nm.index_add_(0, i, -k * e * m[j])",
        "c = tf.GradientTape()\nz = c.gradient(z, [a, m])\nfor u, v in zip([a, m], z):\n    u.assign_sub(k * v)",
        "if o * (a @ x) <= 0:\n    a += o * x",
        "f = jax.jit(jax.grad(cost))\nd = f(a)\na = a - k * d",
        "_, d = jax.value_and_grad(cost)(a)\na = jax.tree.map(lambda u, v: u - k * v, a, d)",
        "z = jax.grad(cost)(a)\na = [u - k * v for u, v in zip(a, z)]",
    ],
    "optax-update": ["params = optax.apply_updates(params, u)"],
    "train-on-batch": ["model.train_on_batch(x, y)", "clf.partial_fit(x, y)"],
    "named-step": ["model.optimize_parameters()", "state = train_step(state, x)"],
    "update-in-place": [
        "w1.assign_sub(lr * g)",
        "for p in model.parameters():\n    p.data.add_(-0.1 * p.grad)",
        "for p in model.parameters():\n    p.add_(p.grad, alpha=-lr)",
        "for a, b in zip(ema.parameters(), net.parameters()):\n    a.data.mul_(m).add_(b.data, alpha=1 - m)",
        "for v, g in zip(vs, gs):\n    v.assign_sub(0.1 * g)",
        "for v, d in zip(m.trainable_variables, ds):\n    v.assign_add(-0.05 * d)",
        "for v, d in zip(vs, tape.gradient(loss, vs)):\n    v.assign_sub(0.05 * d)",
    ],
    "update-by-hand": [
        "w -= lr * g",
        "w = w - lr * g",
        "w[:] = w - 0.1 * g",
        "x -= 0.01 * grad(x)",
        "w, b = w - 0.1 * dw, b - 0.1 * db",
        "w -= 0.1 * X.T @ (X @ w - y)",
        "theta = theta - (alpha / m) * X.T.dot(h - y)",
        "A -= 0.1 * (x.T @ e)",
        "d = x.T @ (x @ M - y)\nM = M - 0.05 * d",
        "for i in range(1, L):\n    self.W[i] += self.lr * deltas[i]",
        "for k in model:\n    model[k] += learning_rate * g / np.sqrt(cache[k])",
        "for layer in net:\n    layer.w -= 0.1 * layer.dw",
        "for i in range(n):\n    unit = net[i]\n    unit.w -= 0.1 * unit.dw",
        "v = 0.9 * v - lr * g\nu += v",
        "velocity = 0.9 * velocity + grad\nflat -= 0.05 * velocity",
        "m = 0.9 * m + 0.1 * g\nmh = m / c\nw -= 0.01 * mh / (np.sqrt(vh) + 1e-8)",
        "change = 0.1 * slope\nweights -= change",
        "syn0 += l0.T.dot(l1_delta)",
        "w += eta * (target - guess) * x",
        "Q[s, a] += alpha * (r + gamma * Q[s2].max() - Q[s, a])",
        "centers[k] += (x - centers[k]) / counts[k]",
        "params = [p - lr * g for p, g in zip(params, grads)]",
        "params = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)",
        "w.assign(w - lr * g)",
        "for p in model.parameters():\n    p.data -= 0.1 * p.grad",
        "for a, d in zip(ts, torch.autograd.grad(loss, ts)):\n    a -= d / 20",
        "for group in o.param_groups:\n    for p in group['params']:\n        p.data -= group['lr'] * p.grad",
    ],
}
NOT_UPDATES = [
    "loss.backward()",
    "scheduler.step()",
    "loss.backward()\nscheduler.step()\nprof.step()",
    "obs = env.step(action)",
    "opt.update(vars(args))",
    "state = {'o': torch.optim.SGD(ps)}\nstate.update(epoch=t)",
    "model.train()",
    "total += alpha * loss",
    "running = 0.9 * running + 0.1 * loss",
    "lr -= decay * lr",
    "group['lr'] = low + share * (learning_rate - low)",
    "dW += np.dot(x.T, delta)",
    "w += 2 * margin",
    "x = x + 0.5 * block(x)",
    "image -= 0.5 * mean",
    "fused = beta - mean * gamma / std",
    "drift = f - g**2 * score * 0.5",
    "position += velocity * dt",
    "mean += (x - mean) * share",
    "m[c] += (x - m[c]) / seen[c]",
    "confusion[truth, guess] += 1",
    "m[i, j] += k * hits",
    "x = x - k * (x - model(x, t)) * sigma",
    "box = detect(x)\nbox[i] -= 0.5 * (box[j] - box[i])",
    "m[:, 0] -= 0.5 * (m[:, 2] - m[:, 0])",
    "kernel, bias = fuse(self.dw_conv[t])\nkernel_sum += kernel",
    "head.weight += other.weight",
    "extra = weight @ shift\nbias.add_(extra)",
    "z = jax.grad(cost)(a)\nu += z / 4",
    "agent.train(False)",
    "agent_config.update(overrides)",
    "policy.update({'lr': 1})",
    "meter.update(loss)",
    "self.metric.partial_fit(features, targets)",
    "a = np.eye(3)\nfor j in rated:\n    a += np.outer(u[j], u[j])\nu[t] = np.linalg.solve(a, np.tanh(a * b))",
    "x = x + 0.01 * grad.sign()",
    "for p in model.parameters():\n    count += p.numel()",
    "for p in model.parameters():\n    p.grad.add_(0.1 * noise)",
    "for a, d in zip(sums, tape.gradient(loss, vs)):\n    a.assign_add(d)",
    "from sklearn.preprocessing import StandardScaler\nStandardScaler().partial_fit(x)\nStandardScaler().fit(x)",
    "tf.keras.preprocessing.image.ImageDataGenerator().fit(x)",
    "sess.run([loss, train_accuracy], feed_dict={x: train_x})",
]


@pytest.mark.parametrize(("rule", "body"), [(rule, body) for rule, bodies in UPDATES.items() for body in bodies])
def test_update(tmp_path, rule, body):
    (finding,) = check(tmp_path, train=in_a_loop(body, "# <"))
    assert (finding.evidence.rule, finding.role) == (rule, "step")


@pytest.mark.parametrize("body", NOT_UPDATES)
def test_not_an_update(tmp_path, body):
    check(tmp_path, train=in_a_loop(body, ""))


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        ("keras-fit", "import keras\nnet = keras.Sequential()\nnet.fit(x)  # <"),
        ("keras-fit", "import keras\nclass N(keras.Model): ...\nfor k in folds:  # <\n    N().fit(x)  # <"),
        ("keras-fit", "import tensorflow\ndef f(m):\n    m.fit(x, epochs=2)  # <"),
        ("keras-fit", "import keras\nprint(f'{keras.Model().fit(x)}')  # !"),
        ("lightning-fit", "import pytorch_lightning as pl\npl.Trainer().fit(m)  # <"),
        ("transformers-train", "from transformers import Trainer\nclass T(Trainer): ...\nT().train()  # <"),
        ("lightning-cli", "from lightning.pytorch.cli import LightningCLI\nLightningCLI(M)  # <"),
        ("library-loop", "import xgboost as x\nx.train(p, d)  # <\nx.XGBRanker().fit(a, b)  # <"),
        ("library-loop", "import lightgbm as l\nfor fold in folds:  # <\n    l.LGBMRegressor().fit(a, b)  # <"),
        ("library-loop", "import stable_baselines3\nmodel = TABLE[name]()\nmodel.learn(9)  # <"),
        ("library-loop", "import optuna\nstudy = optuna.create_study()\nstudy.optimize(objective)  # <"),
        ("study-tell", "import optuna\nfor i in a:  # <\n    t = s.ask()\n    s.tell(t, f(t))"),
        ("boosting-round", "import xgboost\nb = xgboost.Booster()\nfor i in a:  # <\n    b.update(d, i)"),
        ("library-loop", "from stable_baselines3 import PPO\nPPO().learn(9)  # <"),
        ("library-loop", "from ignite.engine import Engine\nEngine(step).run(x)  # <"),
        ("library-loop", "from sklearn.neural_network import MLPRegressor\nMLPRegressor().fit(x, y)  # <"),
        ("library-loop", "import sklearn as s\ns.pipeline.Pipeline([s.neural_network.MLPRegressor()]).fit(x)  # <"),
        ("other-trainer", "from stable_baselines import PPO2\nPPO2().learn(9)  # !"),
        ("other-trainer", "from sklearn.svm import SVC\nSVC().fit(x, y)  # !"),
        ("other-trainer", "for seed in seeds:  # !\n    self.optimizer.minimize(self.sess)  # !"),
        ("session-run", "import tensorflow\nfor e in a:  # !\n    for i in b:  # !\n        sess.run([train_op, x])"),
        ("session-run", "import tensorflow as tf\nf = tf.train.Adam().minimize(x)\nwhile 1:  # !\n    f.run()"),
    ],
)
def test_trainer_or_session(tmp_path, rule, text):
    assert {finding.evidence.rule for finding in check(tmp_path, train=text)} == {rule}


SCRIPTS = {
    "an Optuna objective that is an object, or behind a lambda": """
        import optuna
        class Objective:
            def __call__(self, trial):
                for x in data:  # <
                    optimizer.step()
        def objective(trial, data):
            for x in data:  # <
                optimizer.step()
        study = optuna.create_study()
        study.optimize(Objective())  # <
        study.optimize(lambda trial: objective(trial, data))  # <
        """,
    "helper that returns new weights": """
        def descend(a, slope, learning_rate):
            return a - learning_rate * slope
        for i in range(9):  # <
            a = descend(a, s, 0.1)
        """,
    "one step function for training and evaluation": """
        def step(x, optimizer=None, mode="train"):
            if optimizer is not None and mode == "train":
                optimizer.step()
        for epoch in range(9):  # <
            for x in a:  # <
                step(x, o)
            for x in b:
                step(x)
            for x in c:
                step(x, o, mode="eval")
        """,
    "an optimizer known only through its caller": """
        import torch
        def run(o):
            while more():  # <
                o.step()
        run(torch.optim.SGD(ps))
        """,
    "the loops of a home-made optimizer are its update": """
        class Muon(torch.optim.Optimizer):
            def step(self):
                for _ in range(5):
                    w -= lr * g
        optimizer = Muon()
        for x in data:  # <
            optimizer.step()
        """,
    "layers that update themselves": """
        class Dense:
            def backward(self, grad):
                self.w -= self.lr * grad
        class Net:
            def __init__(self):
                self.stack = [Dense(), Dense()]
            def fit(self):
                for i in range(self.params["rounds"]):  # <
                    for part in reversed(self.stack):
                        part.backward(g)
        Net().fit()
        """,
    "rows that the data picks": """
        import numpy as np
        for e in range(9):  # <
            for some in np.random.permutation(96).reshape(12, 8):  # <
                a, b = both[some].T
                z = 1 / (1 + np.exp((m[a] * m[b]).sum(1)))
                m[a] += 0.1 * z[:, None] * m[b]
            for u, i, r in known:  # <
                weights[u] -= lr * (weights[u] @ items[i] - r) * items[i]
        """,
    "a backward pass that updates each layer as it goes": """
        for e in range(9):  # <
            for i in reversed(range(3)):
                d = (d @ m[i].T) * (1 - h[i] ** 2)
                m[i] -= lr * h[i].T @ d
        """,
    "a table behind an object's methods": """
        class Player:
            def best(self, s):
                return max(self.memory[s].values())
            def note(self, s, a, r, u):
                self.memory[s][a] += self.k * (r + self.c * self.best(u) - self.memory[s][a])
        me = Player()
        for e in range(9):  # <
            while going():  # <
                me.note(s, a, r, u)
        while going():
            me.best(s)
        """,
    "a helper with no telling name": """
        def forward(a, x):
            return x @ a
        def better(a, x, o):
            return a - k * (x.T @ (forward(a, x) - o))
        for x, o in many:  # <
            a = better(a, x, o)
        """,
    "a validation script whose helpers change each batch": """
        def smooth(a, near, k):
            for i, j in near:
                pass
            a[i] += k * (a[j] - a[i])
        class Meter:
            def update(self, x):
                self.mean += self.k * (x - self.mean)
        meter = Meter()
        for x in data:
            out = model(x)
            smooth(out, near, 0.5)
            meter.update(out)
        """,
    "an nnx step with its arguments bound": """
        from flax import nnx
        @nnx.jit
        def go(net, o, x):
            o.update(nnx.grad(cost)(net, x))
        bound = nnx.cached_partial(go, net, nnx.Optimizer(net, tx))
        for x in data:  # <
            bound(x)
        """,
    "dead code": """
        def old():
            for x in a:
                optimizer.step()
        for x in b:  # <
            optimizer.step()
        """,
    "model.train is not Trainer.train": """
        class Trainer:
            def train(self):
                for x in a:  # <
                    self.optimizer.step()
        Trainer().train()
        for model in load():
            model.train()
        """,
    "other processes": """
        import multiprocessing
        def work():
            for x in a:  # <
                optimizer.step()
        for rank in range(2):
            multiprocessing.Process(target=work).start()
        """,
    "recursion": """
        def a():
            for x in y:  # <
                b()
        def b():
            optimizer.step()
            a()
        a()
        """,
    "a classifier fitted for evaluation": """
        from sklearn.svm import SVC
        for x in a:  # <
            optimizer.step()
        for x in b:
            SVC().fit(x)
        """,
    "tf.function": """
        import tensorflow as tf
        def inner():
            for x in data:  # !
                optimizer.apply_gradients(g)
        @tf.function(jit_compile=True)
        def epoch():
            inner()
        for e in range(9):  # <
            epoch()
        """,
    "generator and coroutine": """
        def steps():
            for x in a:  # !
                optimizer.step()
                yield
        async def serve():
            async for x in b:  # !
                optimizer.step()
        list(steps()), run(serve())
        """,
    "a loop compiled by JAX": """
        import jax
        def step(state, x):
            return state.apply_gradients(grads=x), None
        jax.lax.scan(step, state, xs)  # !
        """,
}


@pytest.mark.parametrize("text", SCRIPTS.values(), ids=SCRIPTS)
def test_script(tmp_path, text):
    check(tmp_path, train=text)


def test_through_packages_base_classes_and_callable_objects(tmp_path):
    findings = check(
        tmp_path,
        train="import pkg\nfor seed in seeds:  # <\n    pkg.Trainer().run()",
        pkg__init="from .own import *",
        pkg__base="class Base:\n    def run(self):\n        for e in epochs:  # <\n            self.epoch()",
        pkg__update="class Update:\n    def __call__(self):\n        self.optimizer.step()",
        pkg__own="""
            from . import base, update
            class Trainer(base.Base):
                def __init__(self):
                    self.go = update.Update()
                def epoch(self):
                    for x in data:  # <
                        self.go()
                    for x in held_out:
                        print(x)
            if __name__ == "__main__":
                for x in demo:
                    optimizer.step()
            """,
    )
    assert findings[0].evidence.through == ("run", "epoch", "__call__")


def test_through_a_registry(tmp_path):
    check(
        tmp_path,
        train="from models import create\nmodel = create(name)\nfor x in data:  # <\n    model.improve(x)",
        models__init="import importlib\ndef create(n):\n    return importlib.import_module('models.' + n).Model()",
        models__gan="class Model:\n    def improve(self, x):\n        self.optimizer_G.step()",
    )


def test_every_rule_is_documented():
    manual = (Path(__file__).parents[2] / "docs" / "finding-loops.md").read_text()
    assert [name for name in RULES if f"`{name}`" not in manual] == []


def test_a_line_number_names_the_same_loop_after_instrumenting(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("while a():\n    if b():\n        break\nfor x in c():\n    pass\nfor y in d():\n    pass\n")
    command = ["instrument", str(script), "--loop", f"{script}:1", "--loop", f"{script}:6"]
    assert main(command) == 0
    once = script.read_text()
    assert "loop_exit" in once and "for x in c()" in once
    assert main(command) == 0 and script.read_text() == once


@pytest.mark.parametrize(
    ("source", "is_wrapped"),
    [
        ("import kiln\nkiln.Trainer().fit(3)\n", True),
        ("from lightning.pytorch.cli import LightningCLI\nLightningCLI()\n", False),
    ],
)
def test_naming_a_call_overrides_only_the_lack_of_an_adapter(tmp_path, source, is_wrapped):
    script = tmp_path / "train.py"
    script.write_text(source)
    main(["instrument", str(script), "--loop", f"{script}:2"])
    assert ("_detrain.fit(" in script.read_text()) == is_wrapped
