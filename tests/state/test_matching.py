"""Set-up may order a list otherwise in each process, as `list(set(...))` does. Objects still get their own state."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from worlds import bare_process, difference

from rewriter.adapters.numpy import arrays
from rewriter.state.baseline import Baseline
from rewriter.state.handler import Inexact
from rewriter.state.restore import restore
from rewriter.state.snapshot import capture


class Weight:
    def __init__(self, size=2, fill=0.0):
        self.data = np.full(size, fill, float)


def model_of(weights):
    return SimpleNamespace(layers={f"layer{n}": SimpleNamespace(weight=each) for n, each in enumerate(weights)})


def weights_of(model):
    return [layer.weight for layer in model.layers.values()]


def shuffled(items, seed):
    return random.Random(seed).sample(list(items), len(items))


def resumed(set_up, change, starts=2):
    """Run `change` once in each of several processes, each of which goes on from the checkpoint of the one before."""
    process = bare_process(arrays)
    world = set_up(0)
    saved = difference(process, world, change)
    for seed in range(1, starts + 1):
        world = set_up(seed)
        baseline = Baseline(process.state, world)
        restore(baseline, saved.objects, saved.tensors)
        change(world)
        saved = capture(baseline)
    assert not saved.problems
    return world


def train(weights):
    for number, weight in enumerate(weights):
        weight.data += number


HOLDERS = {
    "list": list,
    "tuple": tuple,
    "keys": dict.fromkeys,
    "by index": lambda body: dict(enumerate(body)),
    "groups": lambda body: [{"params": [each]} for each in body],
    "wrappers": lambda body: [SimpleNamespace(weight=each) for each in body],
    "leftover variable": lambda body: body[-1],
    "by id": lambda body: {id(each): (each, [0]) for each in body},
}


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("count", [5, 300])
def test_equal_weights_are_told_apart_by_their_owner_although_another_path_is_shorter(holder, count):
    def set_up(seed):
        model = model_of([Weight() for _ in range(count)])
        model.layers["layer0"].model = model
        return {"body": HOLDERS[holder](shuffled(weights_of(model), seed)), "model": model}

    world = resumed(set_up, lambda world: train(weights_of(world["model"])))
    assert [weight.data[0] for weight in weights_of(world["model"])] == [3 * n for n in range(count)]


@pytest.mark.parametrize("make", [lambda n: Weight(size=n + 1), lambda n: Weight(fill=n / 8), lambda n: Weight()])
def test_objects_that_only_lists_hold_are_told_apart_by_their_contents(make):
    def set_up(seed):
        layers = [make(n) for n in range(6)]
        body = shuffled(layers, seed)
        return {"leftover": body[0], "body": body, "net": SimpleNamespace(layers=layers)}

    world = resumed(set_up, lambda world: train(world["net"].layers))
    assert [each.data.tolist() for each in world["net"].layers] == [(make(n).data + 3 * n).tolist() for n in range(6)]


@pytest.mark.parametrize("key", [lambda weight: weight, id], ids=["object", "id"])
@pytest.mark.parametrize("made_in_loop", [False, True])
def test_state_that_is_keyed_by_the_weights(key, made_in_loop):
    def set_up(seed):
        model = model_of([Weight() for _ in range(6)])
        body = () if made_in_loop else shuffled(weights_of(model), seed)
        return {"state": {key(each): np.zeros(2) for each in body}, "model": model}

    def change(world):
        for number, weight in enumerate(weights_of(world["model"])):
            world["state"].setdefault(key(weight), np.zeros(2))[...] += number

    world = resumed(set_up, change)
    assert len(world["state"]) == 6
    assert [world["state"][key(each)][0] for each in weights_of(world["model"])] == [3 * n for n in range(6)]


@pytest.mark.parametrize("count", [7, 300])
def test_what_was_built_beside_a_list_goes_on_matching_it(count):
    def set_up(seed):
        model = model_of([Weight(size=1 + n % 3, fill=n) for n in range(count)])
        body = shuffled(weights_of(model), seed)
        names = [f"w{each.data[0]:.0f}" for each in body]
        return {
            "model": model,
            "body": body,
            "velocity": [np.zeros_like(each.data) for each in body],
            "rates": [float(each.data[0]) for each in body],
            "names": names,
            "places": {name: place for place, name in enumerate(names)},
        }

    def change(world):
        for velocity, rate in zip(world["velocity"], world["rates"], strict=True):
            velocity += rate

    world = resumed(set_up, change)
    for number, weight in enumerate(weights_of(world["model"])):
        place = world["body"].index(weight)
        assert world["velocity"][place].tolist() == [3 * number] * len(weight.data)
        assert (world["names"][place], world["places"][f"w{number}"]) == (f"w{number}", place)


def test_arrays_that_follow_a_set_itself_are_refused():
    def set_up(seed):
        model = model_of([Weight(fill=n) for n in range(6)])
        return {"model": model, "first": [each.data.copy() for each in shuffled(weights_of(model), seed)]}

    with pytest.raises(Inexact, match="`first` was built in the order of a set"):
        resumed(set_up, lambda world: None)


def test_a_long_list_of_numbers_whose_class_adds_an_attribute():
    class Losses(list):
        pass

    def set_up(seed):
        losses = Losses(range(300))
        losses.notes = []
        return {"losses": losses}

    assert resumed(set_up, lambda world: world["losses"].notes.append(1))["losses"].notes == [1, 1, 1]


def test_a_list_that_an_edit_changed_is_left_as_set_up_made_it():
    def set_up(seed):
        return {"count": [0], "sizes": [[2], [1], [1]] if seed else [[1], [2], [0]], "order": [seed, 5]}

    world = resumed(set_up, lambda world: world["count"].append(1), starts=1)
    assert (world["sizes"], world["order"]) == ([[2], [1], [1]], [1, 5])


def test_a_change_to_an_object_that_only_a_frozen_set_holds():
    world = resumed(lambda _: {"held": frozenset([Weight()])}, lambda world: train([Weight(), *world["held"]]))
    assert [each.data[0] for each in world["held"]] == [3]


@pytest.mark.parametrize("key", [lambda weight: weight, id], ids=["object", "id"])
@pytest.mark.parametrize("is_listed", [False, True])
def test_objects_keep_the_numbers_that_an_index_first_gave_them(key, is_listed):
    def set_up(seed):
        model = model_of([Weight() for _ in range(6)])
        body = shuffled(weights_of(model), seed)
        places = {key(each): place for place, each in enumerate(body)}
        return {"model": model, "places": places, "totals": np.zeros(6), "body": is_listed and body}

    def change(world):
        for number, weight in enumerate(weights_of(world["model"])):
            world["totals"][world["places"][key(weight)]] += number

    world = resumed(set_up, change)
    assert [world["totals"][world["places"][key(each)]] for each in weights_of(world["model"])] == [0, 3, 6, 9, 12, 15]
    assert list(world["places"].values()) == list(range(6))
