import ast

import pytest

from rewriter.engine.selfcheck.timers import Timers

HEAD = "import threading, time\nimport numpy as np\n"
TIMERS = [
    "def lap(clock=time.time):\n    return clock()\nx += lap()",
    "x += (time.time() - began) % 60",
    "for step in steps:\n    if time.time() < due:\n        continue\n    x += 1",
    "def log():\n    global x\n    if time.time() < due:\n        return\n    x += 1",
    "def poll():\n    global x\n    x += 1\nthreading.Timer(1, poll).start()",
    "x = np.empty(9)\nx[0] += 1",
    "np.copyto(x, time.time())",
]
OTHERS = [
    "x -= grad * args.time_scale * cfg['env']['speed']",
    "x = np.empty(9)\nx[:] = 0\nx -= grad",
    "for step in steps:\n    if time.time() > limit:\n        break\n    else:\n        x -= grad",
    "def fit():\n    global x\n    for _ in y:\n        if time.time() > limit:\n            return\n        x -= 1",
    "row = np.append(x, time.time())",
    "x += time.time_ns() % 999_983",
]


@pytest.mark.parametrize("source", TIMERS + OTHERS)
def test_what_may_rightly_differ(source):
    assert Timers([ast.parse(HEAD + source)]).is_timer("", "x") == (source in TIMERS)
