"""Try an adapter on releases of its library in which one private name has moved.

The name is changed in the adapter's source as it is imported. To the adapter that is the same as a change in the
library, which itself goes on working, and it reaches the names of C code and of instances too.

`python moving.py PLAN` imports the library once, and forks a process for each run of the script.
"""

import ast
import dataclasses
import functools
import json
import re
import shutil
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

import forking

ADAPTERS = Path(__file__).resolve().parent.parent / "rewriter" / "adapters"
_INNER_MODULE = re.compile(r"tensorflow\.python|keras\.src|.*\._")
_NAMES_A_PART = ("require", "wrap", "patch", "stand_in")


def private_names(*adapters):
    """Underscored attributes, whatever is patched or required, inner modules, and a private function's variables."""
    files = [file for name in adapters for file in (*ADAPTERS.glob(f"{name}.py"), *ADAPTERS.glob(f"{name}/*.py"))]
    found, own = set(), {"_all", "_exit", "_getframe"}
    for node in (node for file in files for node in ast.walk(ast.parse(file.read_text()))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), attr=name) | ast.FunctionDef(name=name):
                own.add(name)
            case ast.Attribute(attr=name) | ast.Constant(value=str(name)) if re.fullmatch(r"_[a-zA-Z]\w*", name):
                found.add(name)
            case ast.Assign(targets=[ast.Name(id="_PARAMETERS" | "_LOCALS")], value=ast.Set(elts=variables)):
                found.update(each.value for each in variables)
            case ast.ImportFrom(module=module, names=names) if _INNER_MODULE.match(module):
                found.update(each.name for each in names)
            case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called), args=args) if called in _NAMES_A_PART:
                found.update(each.value for each in args[1:] if isinstance(each, ast.Constant))
    return sorted(name for name in found - own if isinstance(name, str) and not re.match("__|_detrain", name))


def move(name):
    stock = SourceFileLoader.get_code

    def get_code(loader, module):
        if not module.startswith("rewriter.adapters.") or name not in (source := loader.get_source(module)):
            return stock(loader, module)
        tree = ast.parse(source)
        for node in ast.walk(tree):
            match node:
                case ast.Attribute(attr=found) if found == name and name.startswith("_"):
                    node.attr += "_moved"
                case ast.Constant(value=str(found)) if found == name:
                    node.value += "_moved"
                case ast.ImportFrom(module=package, names=names) if _INNER_MODULE.match(package):
                    for each in (each for each in names if each.name == name):
                        each.name, each.asname = f"{name}_moved", each.asname or name
        return compile(tree, loader.path, "exec")

    if name:
        SourceFileLoader.get_code = get_code


def main(plan):
    """For each name, and first for none: a whole run, one that gets SIGTERM half-way, and its resume."""
    forking.preload(*plan["imports"])
    source, outcomes = Path(plan["folder"]), {}
    for name in ("", *plan["names"]):
        whole, broken = (shutil.copytree(source, source.with_name(f"{kind}-{name}")) for kind in ("whole", "broken"))
        run = functools.partial(forking.train, every=100, how="term", before=functools.partial(move, name))
        runs = [run(whole)]
        if steps := runs[0].steps:
            runs += [run(broken, stop_at=steps[len(steps) // 2]), run(broken)]
        outcomes[name] = [dataclasses.astuple(each) for each in runs]
        source.with_name("outcomes.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
