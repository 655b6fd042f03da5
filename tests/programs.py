"""A seeded generator of training scripts, which mixes loop shapes, kinds of state and sources of data."""
# ruff: noqa: E501

import random
import textwrap

PRELUDE = """
import collections, copy, dataclasses, functools, itertools, random
import numpy as np
import report

rng = np.random.default_rng()
X = np.random.randn({rows}, 4)
calls = 0

def forever(make):
    while True:
        yield from make()

def logged(source, meter):
    for i, item in enumerate(source):
        yield item
        if i % 3 == 0:
            print(i, meter["total"] / meter["count"])
"""

TORCH_PRELUDE = """
import torch
from torch import nn
from torch.utils.data import DataLoader

class Noisy(torch.utils.data.Dataset):
    def __init__(self):
        self.rng, self.served = np.random.default_rng(), 0
    def __len__(self):
        return len(X)
    def __getitem__(self, i):
        self.served += 1
        noise = self.rng.normal() + random.random() + np.random.rand() + torch.rand(()).item()
        return X[i] + 0.1 * noise + 1e-3 * self.served

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        pool = []
        for row in X:
            pool.append(row + 0.1 * np.random.rand())
            if len(pool) > 3:
                yield pool.pop(random.randrange(len(pool)))
        yield from pool
"""

# Each gives `batches()`, which returns one epoch's iterable.
SOURCES = {
    "array": "batches = lambda: X[rng.permutation(len(X))].reshape(-1, 4, 4)",
    "split": "batches = lambda: np.array_split(X[np.random.permutation(len(X))], len(X) // 4)",
    "generator": """
        def batches():
            order = rng.permutation(len(X))
            for start in range(0, len(X), 4):
                yield X[order[start:start + 4]] + 0.1 * random.random()
    """,
    "expression": "batches = lambda: (X[rows] * np.random.uniform(0.9, 1.1) for rows in rng.permutation(len(X)).reshape(-1, 4))",
    "mapped": "batches = lambda: map(lambda i: X[i:i + 4] + rng.normal(), range(0, len(X), 4))",
    "object": """
        class Batches:
            def __iter__(self):
                self.at, self.order = 0, np.random.permutation(len(X))
                return self
            def __next__(self):
                if self.at >= len(X):
                    raise StopIteration
                self.at += 4
                return X[self.order[self.at - 4:self.at]]
        batches = lambda: (batch for batch in Batches())
    """,
    "endless": """
        def stream():
            pool = []
            for row in itertools.cycle(X):
                pool.append(row)
                if len(pool) == 9:
                    yield np.stack([pool.pop(random.randrange(len(pool))) for _ in range(4)])
        source = stream()
        batches = lambda: itertools.islice(source, len(X) // 4)
    """,
}
TORCH_SOURCES = {
    name: f"loader = DataLoader({arguments})\nbatches = lambda: loader"
    for name, arguments in {
        "loader": "Noisy(), 4, shuffle=True",
        "own generator": "Noisy(), 4, shuffle=True, drop_last=True, generator=torch.Generator().manual_seed(1)",
        "workers": "Noisy(), 4, shuffle=True, num_workers=2",
        "persistent": "Noisy(), 4, shuffle=True, num_workers=2, persistent_workers=True",
        "iterable": "Stream(), 4",
        "iterable workers": "Stream(), 8, num_workers=2",
        "iterable persistent": "Stream(), 8, num_workers=2, persistent_workers=True",
    }.items()
}

# Each is its set-up, and a step that sets `extra`, a number that depends on all of its past.
STATES = {
    "deque": (
        "Move = collections.namedtuple('Move', 'row weight')\nmemory = collections.deque(maxlen=5)",
        "memory.append(Move(x[0].copy(), random.random()))\nextra += random.choice(memory).row.sum() * memory[0].weight",
    ),
    "closure": (
        "def counter():\n    n = 0.0\n    def bump(by):\n        nonlocal n\n        n = n / 2 + by\n        return n\n    return bump\nbumps = [counter()]",
        "if random.random() < 0.2:\n    bumps.append(counter())\nextra += sum(bump(x.mean()) for bump in bumps)",
    ),
    "views": (
        "net = {'flat': np.zeros(4)}\nnet['half'] = net['flat'][::2]",
        "if random.random() < 0.2:\n    net['flat'] = np.append(net['flat'], 1.0)\n    net['half'] = net['flat'][::2]\nnet['flat'] += x.mean()\nextra += net['half'].sum()",
    ),
    "slots": (
        "@dataclasses.dataclass(slots=True)\nclass Node:\n    value: float\n    before: object = None\nchain = [Node(0.0)]",
        "chain[0] = Node(chain[0].value / 2 + x.max(), chain[0])\nextra += chain[0].before.value",
    ),
    "class": (
        "class Tally:\n    total = 0.0\n    seen = collections.Counter()",
        "Tally.total += x.min()\nTally.seen[random.randrange(5)] += 1\nextra += Tally.total + Tally.seen.most_common(1)[0][0]",
    ),
    "generators": (
        "dice = [random.Random(), np.random.RandomState()]",
        "if random.random() < 0.2:\n    dice[0] = random.Random()\nextra += dice[0].random() + dice[1].randn() + np.random.default_rng().random()",
    ),
    "partial": (
        "scale = {'by': functools.partial(max, 0.0)}",
        "extra += scale['by'](x.mean())\nif random.random() < 0.3:\n    scale['by'] = functools.partial(lambda a, b: a * b, random.random())",
    ),
    "long list": ("trail = [0.0] * 600", "trail.append(float(x.sum()))\ndel trail[0]\nextra += sum(trail)"),
    "ordered": (
        "recent = collections.OrderedDict((key, 0.0) for key in 'abcd')",
        "key = random.choice('abcd')\nrecent[key] += x.mean()\nrecent.move_to_end(key)\nextra += next(iter(recent.values()))",
    ),
    "cycle": ("second = itertools.cycle(np.random.randn(7))", "extra += next(second)"),
}

NUMPY_MODEL = (
    "w = np.zeros(4)",
    "grad = x.T @ (x @ w - x[:, 0]) / len(x) + 1e-3 * np.tanh(extra)\nw -= 0.05 * grad",
    "w",
)
TORCH_MODEL = (
    "model = nn.Sequential(nn.{layer}, nn.BatchNorm1d(6), nn.Dropout(0.2), nn.Linear(6, 1)).double()\n"
    "optimizer = torch.optim.{optimizer}\nschedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)",
    "loss = (model(torch.as_tensor(x)) - np.tanh(extra)).pow(2).mean()\nloss.backward()\n"
    "if calls % {accumulate} == 0:\n    optimizer.step()\n    optimizer.zero_grad()\n    schedule.step()",
    "model",
)

# STEP stands for the body, which has its batch in `x`; MODEL for the making of the model.
SHAPES = {
    "nested": "MODEL\nfor epoch in range(3):\n    for x in batches():\n        STEP\n    history.append(calls)",
    "enumerate": "MODEL\nfor epoch in range(3):\n    for i, x in enumerate(batches(), 1):\n        STEP\n        history.append(i)",
    "logged": "MODEL\nfor epoch in range(3):\n    meter = {'total': 0.0, 'count': 0}\n    for x in logged(batches(), meter):\n        STEP\n        meter['total'] += extra\n        meter['count'] += 1\n    history.append(meter['total'])",
    "refilled": "MODEL\nit, step = iter(batches()), 0\nwhile step < 22:\n    x = next(it, None)\n    if x is None:\n        it = iter(batches())\n        x = next(it)\n    STEP\n    step += 1",
    "forever": "MODEL\nit = forever(batches)\nfor step in range(22):\n    x = next(it)\n    STEP",
    "zipped": "MODEL\nit = forever(batches)\nfor epoch in range(3):\n    for i, x in zip(range(7), it):\n        STEP",
    "folds": "for fold in (k for k in 'ab'):\n    MODEL\n    for epoch in range(2):\n        for x in batches():\n            STEP\n    history.append(copy.deepcopy(WEIGHTS))",
    "siblings": "MODEL\nfor epoch in range(2):\n    for x in batches():\n        STEP\n    history.append(random.random())\n    for x in batches():\n        STEP",
    "phases": "MODEL\nfor x in batches():\n    STEP\nhistory.append(rng.random())\nfor epoch in range(2):\n    for x in batches():\n        STEP",
    "break": "MODEL\nepoch = 0\nwhile True:\n    try:\n        for i, x in enumerate(batches()):\n            STEP\n            if i >= 3 + epoch:\n                break\n        else:\n            history.append('all')\n    finally:\n        epoch += 1\n    if epoch == 4:\n        break",
}


def generate(seed):
    """Return a script, and words that say what it mixes."""
    draw = random.Random(seed)
    torch = seed % 3 == 2
    sources = TORCH_SOURCES if torch else SOURCES
    source, shape, states = draw.choice(list(sources)), draw.choice(list(SHAPES)), draw.sample(list(STATES), 3)
    options = {
        "layer": draw.choice(["Linear(4, 6)", "LazyLinear(6)"]),
        "optimizer": draw.choice(["Adam(model.parameters())", "SGD(model.parameters(), 0.01, 0.9)"]),
        "accumulate": draw.choice([1, 3]),
    }
    model, update, weights = (part.format(**options) for part in (TORCH_MODEL if torch else NUMPY_MODEL))
    step = ["x = np.asarray(x)", "calls += 1", "extra = 0.0", *(STATES[name][1] for name in states), update]
    step.append(f"report.step(calls, extra, x, {weights})")
    body = _fill(SHAPES[shape].replace("WEIGHTS", weights), MODEL=model, STEP="\n".join(step))
    body = "\n".join(
        [*(STATES[name][0] for name in states), "history = []", body, f"report.result({weights}, history)"]
    )
    in_function = draw.random() < 0.5
    if in_function:
        body = f"def main():\n    global calls\n{textwrap.indent(body, '    ')}\nmain()"
    parts = [PRELUDE.format(rows=4 * draw.randint(5, 8)), TORCH_PRELUDE * torch, textwrap.dedent(sources[source]), body]
    return "\n".join(parts) + "\n", f"{shape}, {source}, {states}, in a function: {in_function}"


def _fill(text, **blocks):
    lines = []
    for line in text.splitlines():
        block = blocks.get(line.strip())
        lines.append(textwrap.indent(block, line[: -len(line.strip())]) if block else line)
    return "\n".join(lines)
