"""The process in which one framework is examined. It says what it is about to do, in case that is its end."""

import importlib
import importlib.util
import json
import os
from collections.abc import Callable

from rewriter.diagnose.doctor.fit import adapter_fit
from rewriter.diagnose.doctor.frameworks import FRAMEWORKS
from rewriter.process.adapters import probes

_SECTIONS = {
    "built_with": "asking what it was built with",
    "threads": "counting its threads",
    "determinism": "reading its settings",
    "devices": "listing its devices",
}


def main(module: str, answers: str) -> None:
    with open(answers, "a", encoding="utf-8") as file:

        def tell(**answer: object) -> None:
            print(json.dumps(answer, default=str), file=file, flush=True)

        spec = importlib.util.find_spec(module.partition(".")[0])
        if spec is None or spec.origin is None:  # A bare folder of that name is what `pip uninstall` often leaves.
            tell(status="absent")
        else:
            _examine(module, tell)
        tell(done=True)
    os._exit(0)  # Some frameworks take long to shut down, or crash in it.


def _examine(module: str, tell: Callable[..., None]) -> None:
    tell(doing="being imported")
    try:
        tell(version=str(getattr(importlib.import_module(module), "__version__", "unknown")))
    except Exception as error:
        tell(status="broken", error=_one_line(error))
        return
    facts = probes(module) if module in FRAMEWORKS else None
    for section, doing in (*_SECTIONS.items(), ("problems", "looking for problems")):
        tell(doing=doing)
        try:
            answer = getattr(facts, section, lambda: None)()
            if section == "problems":
                answer = [{"problem": problem, "remedy": remedy} for problem, remedy in answer or ()]
            if answer is not None:
                tell(**{section: answer})
        except Exception as error:
            remedy = f"check that {module} works by itself; if it does, upgrade detrain-rewrite"
            tell(problems=[{"problem": f"it failed while {doing}: {_one_line(error)}", "remedy": remedy}])
    tell(doing="taking its adapter")
    verdict, problems = adapter_fit(module)
    tell(adapter=verdict, problems=[{"problem": problem, "remedy": remedy} for problem, remedy in problems])


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:300]
