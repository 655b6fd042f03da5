"""A feature that does not fit its library goes off alone, with a warning, and the script's call still does its job."""

import types

import pytest
from worlds import bare_process

from rewriter.patching.patcher import require, require_call
from rewriter.state.handler import TypeHandler


class Thing:
    pass


@pytest.fixture
def library():
    module = types.ModuleType("library")
    module.calls = []
    # Its frames must not count as ours or as this file's.
    exec("def step(x, scale=1):\n    calls.append(x)\n    return {1: 10, 2: 20}[x] * scale", vars(module))
    return module


def ours(source):
    """A wrapper whose code lies in the package."""
    namespace = {}
    exec(compile(f"wrapper = {source}", require.__code__.co_filename, "exec"), namespace)
    return namespace["wrapper"]


def test_a_failed_installation_is_taken_back_and_its_neighbours_stay(library, capsys):
    process, stock, handler = bare_process(), library.step, TypeHandler()
    with process.feature("all") as outer:
        with process.feature("seeding") as inner:
            process.add_global_state("seed", lambda: 1, print)
        process.patcher.wrap(library, "step", lambda *_: 0)
        process.handlers.register(Thing, handler)
        assert process.handlers.of(Thing()) is handler
        process.add_global_state("half", lambda: 2, print)
        process.trainers.append(print)
        process.on_import("a_module_of_the_library", print)
        require(library, "_gone")
    assert inner.on and not outer.on
    assert library.step is stock and process.handlers.of(Thing()) is not handler
    assert process.read_global_state() == {"seed": 1} and not process.trainers
    said = capsys.readouterr().err
    assert "all is off" in said and "`library._gone`" in said and said.endswith("[adapter]\n")


@pytest.mark.parametrize(
    "wrapper",
    [
        "lambda original, x: original(x)",  # The library has a new argument.
        "lambda original, x, scale: original(x, scale, 'old')",  # It has lost one.
        "lambda original, x, scale: original(x._gone)",
        "lambda original, x, scale: original(x, scale)._gone",
    ],
)
def test_a_wrapper_that_does_not_fit_leaves_the_call_to_run_once(library, capsys, wrapper):
    process, stock = bare_process(), library.step
    with process.feature("stepping") as feature:
        process.patcher.wrap(library, "step", ours(wrapper))
    held = library.step
    assert (held(1, 3), held(2, 3)) == (30, 60) and library.calls == [1, 2]
    assert not feature.on and library.step is stock
    assert capsys.readouterr().err.count("stepping is off") == 1


def test_the_scripts_own_mistakes_are_raised_and_turn_nothing_off(library, capsys):
    process = bare_process()
    with process.feature("stepping") as feature:
        process.patcher.wrap(library, "step", ours("lambda original, x, then=int: original(x) + then()"))
    with pytest.raises(KeyError):
        library.step(3)
    with pytest.raises(TypeError, match=r"step\(\) missing"):
        library.step()
    with pytest.raises(AttributeError):
        library.step(1, lambda: None.missing)
    assert library.calls == [3, 1] and feature.on and not capsys.readouterr().err


def test_a_feature_goes_with_one_that_it_needs_and_other_patches_stay(library):
    process = bare_process()
    with process.feature("first") as first:
        process.patcher.wrap(library, "step", ours("lambda original, x: original(x._gone)"))
    with process.feature("second") as second:
        second.needs(first)
    with process.feature("third") as third:
        process.patcher.wrap(library, "step", ours("lambda original, x: original(x) + 1"))
    assert (library.step(1), library.step(2)) == (11, 21)
    assert (first.on, second.on, third.on) == (False, False, True)


def test_global_state_that_cannot_be_read_does_not_stop_the_save(capsys):
    process = bare_process()
    process.add_global_state("other", lambda: 1, print)
    with process.feature("saving the RNG"):
        process.add_global_state("rng", ours("lambda: print._gone"), print)
    assert process.read_global_state() == {"other": 1} == process.read_global_state()
    assert "saving the RNG is off" in capsys.readouterr().err


def test_a_private_function_with_other_arguments_is_refused(library, capsys):
    with bare_process().feature("stepping") as feature:
        require_call(library.step, 1, scale=2)
        assert feature.on
        require_call(library.step, 1, offset=2)
    assert not library.calls and "`step` takes other arguments" in capsys.readouterr().err


def test_any_error_of_a_plug_in_turns_it_off_but_the_librarys_own_passes(library, capsys):
    process = bare_process()
    with process.feature("all", plugin="detrain-toy 1.0"), process.feature("steps") as feature:
        process.patcher.wrap(library, "step", lambda original, x: original(x) / 0)
    with pytest.raises(KeyError):
        library.step(3)
    assert feature.on
    assert (library.step(1), library.calls, feature.on) == (10, [3, 1], False)
    said = capsys.readouterr().err
    assert "the plug-in detrain-toy 1.0 does not fit" in said and "upgrade or uninstall it" in said


def test_a_feature_that_needs_one_of_two_goes_off_with_the_second():
    process = bare_process()
    with process.feature("one") as one, process.feature("two") as two, process.feature("either") as either:
        either.needs_one_of(one, two)
    one.turn_off(KeyError())
    assert either.on
    two.turn_off(KeyError())
    assert not either.on
