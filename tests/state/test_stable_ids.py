"""Checkpoints hold none of our module paths, and every path that an earlier release stored leads somewhere."""

import ast
import collections
import importlib.util
import json
import pickle

import pytest
from harness import ROOT
from worlds import bare_process, carried, difference, our_paths

from rewriter.messages import Stop
from rewriter.state import stable_ids
from rewriter.state.baseline import Baseline
from rewriter.state.builtin import containers, external, instances
from rewriter.state.builtin.code import imported
from rewriter.state.handler import TypeHandler
from rewriter.state.restore import restore
from rewriter.state.snapshot import capture

FORMATS = ROOT / "fixtures/formats"


def source_of(module):
    path = ROOT.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


def defined_in(path):
    return {node.name for node in ast.parse(path.read_text()).body if isinstance(node, (ast.FunctionDef, ast.ClassDef))}


def test_each_id_names_the_module_that_defines_it():
    """By the source, so that no library is needed, and so that a module which only imports the name does not count."""
    places = [place.split(":") for place in stable_ids.PLACES.values()]
    assert not [(module, name) for module, name in places if name not in defined_in(source_of(module))]
    assert len(set(stable_ids.PLACES.values())) == len(stable_ids.TABLE.replace("\n\n", "\n").strip().splitlines())


def test_no_id_is_dropped_and_every_former_name_has_one():
    first = json.loads((FORMATS / "checkpoint-1/names.json").read_text())["globals"]
    former = {f"{module}:{name}" for module, names in first.items() for name in names.split()}
    assert stable_ids.FORMER_NAMES.keys() >= former | set((FORMATS / "state-2/recipes.txt").read_text().split())
    assert stable_ids.PLACES.keys() >= set((FORMATS / "state-3/ids.txt").read_text().split())


def test_each_recipe_in_the_source_has_an_id():
    """This covers the recipes that no test saves here, such as a GPU's."""
    lacking = set()
    for path in (ROOT / "rewriter").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        if "Recipe" not in (text := path.read_text()) and "Recreated" not in text:
            continue
        own = defined_in(path)
        for scope in ast.walk(ast.parse(text)):
            is_recipe = isinstance(scope, ast.FunctionDef) and scope.returns and ast.unparse(scope.returns) == "Recipe"
            for node in ast.walk(scope) if is_recipe or isinstance(scope, ast.Lambda) else ():
                match node:
                    case ast.Tuple([ast.Name(name), ast.Tuple()]) if name in own:
                        lacking |= set() if stable_ids.id_of(module, name) else {f"{module}:{name}"}
    assert not lacking


def test_our_modules_whose_objects_are_not_walked_exist():
    assert all(importlib.util.find_spec(f"rewriter.{name}") for name in external.OURS.split())


def test_a_recipe_is_found_after_it_has_moved(monkeypatch):
    saved = difference(bare_process(), {}, lambda world: world.update(recent=collections.deque([1], 3)))
    monkeypatch.setitem(globals(), "moved", containers.blank_deque)
    monkeypatch.delattr(containers, "blank_deque")
    monkeypatch.setitem(stable_ids.PLACES, "python.blank_deque", f"{__name__}:moved")
    restore(Baseline(bare_process().state, world := {}), saved.objects, saved.tensors)
    assert (list(world["recent"]), world["recent"].maxlen) == ([1], 3)


def test_an_id_from_a_later_release_stops_the_resume(monkeypatch, capsys):
    saved = difference(bare_process(), {}, lambda world: world.update(recent=collections.deque()))
    monkeypatch.delitem(stable_ids.PLACES, "python.blank_deque")
    monkeypatch.setattr(Stop, "was_raised", False)
    with pytest.raises(Stop):
        restore(Baseline(bare_process().state, {}), saved.objects, saved.tensors)
    assert "newer release" in capsys.readouterr().err


class Opaque(float):
    """Saved by its pickle, which holds a function of ours."""

    def __reduce__(self):
        return instances.blank, (Opaque, float(self))


class ByRecipe(TypeHandler):
    def __init__(self, *recipe):
        self._recipe = recipe

    def recipe(self, obj):
        return self._recipe


def made_by(*recipe):
    process = bare_process()
    process.handlers.register(Opaque, ByRecipe(*recipe))
    return carried(process, dict, lambda world: world.update(made=Opaque()))[1]["made"]


def test_a_nested_pickle_holds_ids():
    assert carried(bare_process(), dict, lambda world: world.update(rate=Opaque(0.5)))[1]["rate"] == 0.5


def test_a_function_without_an_id_is_saved_by_its_path_and_noticed():
    baseline = Baseline(bare_process().state, world := {})
    world["refill"] = instances.refill
    saved = capture(baseline)
    restore(Baseline(bare_process().state, world := {}), saved.objects, saved.tensors)
    assert world["refill"] is instances.refill
    assert our_paths(saved.objects) == {b"rewriter.state.builtin.instances"}


def test_a_path_given_as_text_is_stored_as_an_id():
    assert made_by(imported, (instances.__name__, "blank")) is instances.blank


def test_former_paths_are_found_as_text_and_in_nested_pickles():
    assert imported("rewriter.runtime.state.instances", "blank") is instances.blank
    saved = {"version": 2, "ambient": {}, "records": [{"at": (None, "", "dict"), "set": {"made": [1]}}]}
    saved["records"].append({"make": [pickle.loads, b"crewriter.runtime.state.instances\nblank\n."]})
    restore(Baseline(bare_process().state, world := {}), pickle.dumps(saved), [])
    assert world["made"] is instances.blank


def test_a_class_of_ours_can_be_renamed():
    def world(name):
        cls = type(name, (), {"__module__": "rewriter.somewhere"})
        members = [cls() for _ in range(2)]
        for member, label in zip(members, name, strict=True):
            member.label = label
        return {"members": members}

    saved = difference(bare_process(), world("ab"), lambda first: setattr(first["members"][0], "count", 1))
    restore(Baseline(bare_process().state, second := world("ba")), saved.objects, saved.tensors)
    assert [vars(member) for member in second["members"]] == [{"label": "a", "count": 1}, {"label": "b"}]
