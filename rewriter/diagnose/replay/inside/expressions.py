"""Evaluate `--print` and `--until` after a step, without disturbing the run."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Hashable, Iterator
from time import monotonic
from types import CodeType
from typing import Any, cast

from rewriter import debug, messages
from rewriter.diagnose.replay.inside.stopping import library_frames
from rewriter.diagnose.replay.task import Task
from rewriter.engine.loops import Loop
from rewriter.engine.selfcheck import name_of
from rewriter.engine.selfcheck.sampling import is_rng, take_samples
from rewriter.engine.session import Session
from rewriter.state.baseline import Baseline, Node

_OF_FILES = ("outputs", "open files")
"""Global state that is costly to read, and that nothing draws from."""
_MOST_FOR_SEARCHES = 0.05
_MOST_ITEMS, _DEEPEST = 10_000, 8


class Refused(Exception):
    """An expression has raised, or has changed the run. The text is for the user."""


class Expressions:
    def __init__(self, session: Session, task: Task) -> None:
        self._session, self._process = session, session.process
        self._prints = [(text, _compiled(text)) for text in task.prints]
        self._until = (task.until, _compiled(task.until)) if task.until else None
        self._count = 0
        self._rngs: list[Node] = []
        self._searched_in, self._next_search = -1.0, 0.0

    def evaluate(self, loop: Loop, step: int) -> tuple[list[str], list[Any], bool]:
        """Return the values as text and for JSON, and whether to stop.

        Every rank evaluates all, since an expression may call a collective. Only rank 0 must succeed.
        """
        texts, values, holds = list[str](), list[Any](), False
        if not (self._prints or self._until):
            return texts, values, holds
        names = self._names(loop)
        with self._process.state.threads_at_rest(), self._unchanged(step), self._rngs_kept(loop):
            for text, code in self._prints:
                with self._attempt("--print", text, step):
                    value = eval(code, dict(names))
                    texts.append(str(value))
                    values.append(_for_json(value))
            if self._until:
                with self._attempt("--until", self._until[0], step):
                    holds = bool(eval(self._until[1], dict(names)))
        return texts, values, holds

    @contextlib.contextmanager
    def _attempt(self, option: str, text: str, step: int) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if self._process.rank:
                debug.swallowed()
                return
            cause = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[0]}"
            remedy = "only the variables of the loop's own function, and of its callers, can be named"
            remedy = remedy if isinstance(error, NameError) else "mend it, or choose other --steps"
            raise Refused(f"{option} `{text}` raised at step {step}: {cause}; {remedy}") from None

    def _names(self, loop: Loop) -> dict[str, Any]:
        """The loop's frame comes first. Behind it are a trainer's own variables, and then those of the callers."""
        names: dict[str, Any] = {}
        for frame in reversed(self._session.loops.users_frames()):
            names |= {**frame.f_globals, **frame.f_locals}
        names |= {name: root for each in self._session.active for name, root in each.roots.items()}
        for frame in reversed(library_frames(loop)):
            names |= frame.f_locals
        return names | {**loop.frame.f_globals, **loop.frame.f_locals}

    @contextlib.contextmanager
    def _rngs_kept(self, loop: Loop) -> Iterator[None]:
        """Put back the libraries' global state, and every RNG that the script's variables lead to."""
        states = {name: each for name, each in self._process.global_state.items() if name not in _OF_FILES}
        before = [(each, each.read()) for each in states.values()]
        rngs = [(node, obj, node.handler.read(obj)) for node in self._find_rngs(loop) if (obj := node.get())]
        try:
            yield
        finally:
            for node, obj, parts in rngs:
                if _differs(parts, node.handler.read(obj)):
                    node.handler.write(obj, parts)
            for each, state in before:
                if _differs(state, each.read()):
                    each.write(state)

    def _find_rngs(self, loop: Loop) -> list[Node]:
        """Search at the first step of each loop, and whenever else that is cheap."""
        began = monotonic()
        if loop.began != self._searched_in or began >= self._next_search:
            known = next((each.baseline for each in reversed(self._session.active) if each.baseline), None)
            with debug.suppress(Exception):  # Then no checkpoint could be made either.
                nodes = Baseline(self._process.state, loop.roots | self._session.scopes(), known).nodes.values()
                self._rngs = [node for node in nodes if is_rng(cast(Hashable, node.cls)) and not node.handler.frozen]
            self._searched_in, self._next_search = loop.began, began + (monotonic() - began) / _MOST_FOR_SEARCHES
        return self._rngs

    @contextlib.contextmanager
    def _unchanged(self, step: int) -> Iterator[None]:
        """Have the self-check's samples show any other effect, at the 1st, 2nd, 4th, 8th ... evaluation."""
        self._count += 1
        if self._count & (self._count - 1):
            yield
            return
        before = take_samples(self._process, self._session.loops)
        yield
        after = take_samples(self._process, self._session.loops, before)
        changed = [each for key, each in after.items() if key in before and each.digest() != before[key].digest()]
        if names := list(dict.fromkeys(name_of(each) for each in changed if self._session.check.counts(each))):
            raise Refused(
                f"an expression changed {messages.some(names, 3)} at step {step}, so the later steps would not be the "
                "run's; let it work on a copy"
            )


def _compiled(text: str) -> CodeType:
    return compile(text.strip(), "<expression>", "eval", dont_inherit=True)


def _differs(before: Any, after: Any) -> bool:
    try:
        return bool(before != after)
    except Exception:  # It holds arrays.
        debug.swallowed()
        return True


def _for_json(value: Any, depth: int = 0) -> Any:
    """Numbers stay numbers, and small arrays become lists. The rest is text, as is `nan`, which JSON lacks."""
    with debug.suppress(Exception):
        if hasattr(value, "shape") and math.prod(value.shape) <= _MOST_ITEMS:
            value = (value if hasattr(value, "tolist") else value.numpy()).tolist()
    if value is None or type(value) in (bool, int, str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, (list, tuple)) and depth < _DEEPEST:
        return [_for_json(each, depth + 1) for each in value]
    if isinstance(value, dict) and depth < _DEEPEST:
        return {str(key): _for_json(each, depth + 1) for key, each in value.items()}
    return str(value)
