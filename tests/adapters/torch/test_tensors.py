import copy
import operator

import pytest
from worlds import bare_process, carried, difference, stored_bytes

from rewriter.state.baseline import Baseline
from rewriter.state.handler import Inexact
from rewriter.state.restore import restore

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def process(torch):
    from rewriter.adapters.numpy import arrays
    from rewriter.adapters.torch import models, tensors

    process = bare_process(arrays, tensors, models)
    yield process
    process.patcher.undo()


def model_world(torch, make):
    def set_up():
        torch.manual_seed(0)
        torch.utils.hooks.RemovableHandle.next_id = 0  # As in a new process.
        return {"model": make(), "made": []}

    return set_up


def assert_same_weights(torch, first, second):
    torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("way", ["data", "numpy", "rebound"])
def test_a_write_that_the_version_counter_misses_is_seen(torch, process, way):
    def change(world):
        weight = world["model"].weight
        if way == "data":
            weight.data.add_(1)
        elif way == "numpy":
            weight.detach().numpy()[...] += 1
        else:
            weight.data = torch.ones(5, 2)

    first, second = carried(process, model_world(torch, lambda: torch.nn.Linear(2, 2)), change)
    assert_same_weights(torch, first["model"], second["model"])


def test_frozen_weights_are_not_stored_and_export_is_told(torch, process):
    world = model_world(torch, lambda: torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Linear(300, 1)))()
    saved = difference(process, world, lambda world: world["model"][1].weight.data.add_(1))
    assert stored_bytes(saved) < 20_000
    assert [(tensor.dtype, tensor.shape) for tensor in saved.tensors] == [("F32", (1, 300))]
    assert [key for key, entry in saved.models["model"].items() if entry["tensor"]] == ["1.weight"]


def test_a_lazy_module_takes_its_class_and_shape(torch, process):
    set_up = model_world(torch, lambda: torch.nn.LazyLinear(3))
    first, second = carried(process, set_up, lambda world: world["model"](torch.ones(2, 5)))
    assert type(second["model"]) is torch.nn.Linear
    assert torch.equal(second["model"](torch.ones(2, 5)), first["model"](torch.ones(2, 5)))


def test_a_tensor_keeps_the_hooks_that_it_was_given_in_the_loop(torch, process):
    def change(world):
        weight, bias = world["model"].parameters()
        weight.register_hook(torch.neg)
        weight.register_hook(torch.zeros_like).remove()
        bias.register_post_accumulate_grad_hook(world["made"].append)

    _, second = carried(process, model_world(torch, lambda: torch.nn.Linear(1, 1)), change)
    second["model"](torch.ones(1)).backward()
    assert second["model"].weight.grad.item() == -1
    assert second["made"] == [second["model"].bias]


@pytest.mark.parametrize("name", ["relu", "ops.aten.add", "ops.aten.add.Tensor", "distributed.ReduceOp.SUM"])
def test_a_function_or_constant_that_was_chosen_in_the_loop(torch, process, name):
    chosen = operator.attrgetter(name)(torch)
    _, second = carried(process, lambda: {"choice": torch.tanh}, lambda world: world.update(choice=chosen))
    assert second["choice"] == chosen


def test_a_parametrization_added_in_the_loop(torch, process):
    set_up = model_world(torch, lambda: torch.nn.Linear(3, 3))
    first, second = carried(
        process, set_up, lambda world: torch.nn.utils.parametrizations.spectral_norm(world["model"])
    )
    assert torch.equal(second["model"](torch.ones(3)), first["model"](torch.ones(3)))


def test_a_scripted_module(torch, process):
    if not hasattr(getattr(torch, "jit", None), "script"):
        pytest.skip("this release has no TorchScript")

    def change(world):
        world["model"](torch.randn(4, 3))
        world["model"].eval()

    first, second = carried(process, model_world(torch, lambda: torch.jit.script(torch.nn.BatchNorm1d(3))), change)
    assert_same_weights(torch, first["model"], second["model"])
    assert not second["model"].training


def test_an_optimizer_and_a_scheduler_made_in_the_loop_go_on_driving_the_model(torch, process):
    def step(world):
        optimizer, schedule = world["made"][:2]
        world["model"](torch.ones(2)).sum().backward()  # The gradients are never cleared, so they are state.
        optimizer.step()
        schedule.step()

    def change(world):
        optimizer = torch.optim.Adam(world["model"].parameters())
        world["made"] += [optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 / (n + 1))]
        step(world)
        world["made"].append(copy.deepcopy(world["model"]))

    first, second = carried(process, model_world(torch, lambda: torch.nn.Linear(2, 2)), change)
    for world in (first, second):
        step(world)
    assert_same_weights(torch, first["model"], second["model"])
    assert_same_weights(torch, first["made"][2], second["made"][2])
    assert type(second["made"][2].weight) is torch.nn.Parameter


def test_memory_stays_shared_between_tensors_and_arrays(torch, process):
    import numpy as np

    def change(world):
        tensor, array = torch.zeros(6), np.zeros(6)
        world["made"] += [tensor, tensor.view(2, 3).T, tensor.numpy()[2:], array, torch.from_numpy(array[1:])]

    tensor, view, of_tensor, array, of_array = carried(process, lambda: {"made": []}, change)[1]["made"]
    tensor += 1
    array += 2
    assert (view.sum(), of_tensor.sum(), of_array.sum()) == (6, 4, 10)


@pytest.mark.parametrize("dtype", ["bfloat16", "bool", "complex64", "sparse"])
def test_other_kinds_of_tensor(torch, process, dtype):
    def change(world):
        world["made"].append(
            torch.eye(40).to_sparse() if dtype == "sparse" else torch.eye(40).to(getattr(torch, dtype))
        )

    first, second = carried(process, lambda: {"made": []}, change)
    torch.testing.assert_close(second["made"], first["made"])


def test_device_memory_goes_through_fetch_and_put(torch, process):
    from rewriter.adapters.torch import tensors

    process.handlers.register(torch.UntypedStorage, tensors.DEVICE)
    set_up = model_world(torch, lambda: torch.nn.Linear(2, 2))
    first, second = carried(process, set_up, lambda world: world["model"].weight.data.add_(1))
    assert_same_weights(torch, first["model"], second["model"])


def test_an_optimizer_over_a_set_gives_each_parameter_its_own_state(torch, process):
    orders = iter([slice(None), slice(None, None, -1)])

    def set_up():
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            *(layer for _ in range(3) for layer in (torch.nn.Linear(3, 3), torch.nn.LayerNorm(3)))
        )
        body = list(model.parameters())[next(orders)]
        averages = [each.detach().clone() for each in body]
        return {"p": body[-1], "body": body, "averages": averages, "optimizer": torch.optim.Adam(body), "model": model}

    def step(world):
        world["model"](torch.arange(3.0))[0].backward()
        world["optimizer"].step()
        for average, parameter in zip(world["averages"], world["body"], strict=True):
            average.lerp_(parameter.detach(), 0.5)

    first, second = carried(process, set_up, step)
    for world in (first, second):
        step(world)
        averages = dict(zip(world["body"], world["averages"], strict=True))
        world["in order"] = [averages[each] for each in world["model"].parameters()]
    assert_same_weights(torch, first["model"], second["model"])
    torch.testing.assert_close(second["in order"], first["in order"], rtol=0, atol=0)


@pytest.mark.parametrize(
    "show",
    [lambda t: t[1, 2], lambda t: t[:, 1:3], lambda t: t[1].expand(9, 4), lambda t: t[1].unfold(0, 2, 1)],
    ids=["scalar", "columns", "expanded", "windows"],
)
def test_a_tensor_is_compared_by_the_elements_that_it_shows(torch, process, show):
    def set_up(hidden, shown):
        whole = torch.full((4, 4), hidden)
        whole.view(-1)[show(torch.arange(16).view(4, 4))] = shown
        return {"floor": show(whole)}

    saved = difference(process, set_up(hidden=1.0, shown=5.0), lambda world: None)
    restore(Baseline(process.state, set_up(hidden=2.0, shown=5.0)), saved.objects, saved.tensors)
    with pytest.raises(Inexact, match="`floor` is not what it was"):
        restore(Baseline(process.state, set_up(hidden=1.0, shown=6.0)), saved.objects, saved.tensors)


@pytest.mark.parametrize("through", ["operator", "function", "checkpoint"])
def test_a_graph_is_spent_once_it_has_been_run_backward(torch, through):
    from torch.utils.checkpoint import checkpoint

    from rewriter.adapters.torch.graphs import _is_spent

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(context, grad):
            return 2 * grad * context.saved_tensors[0]

    x, passes = torch.ones((), requires_grad=True), []
    loss = {
        "operator": torch.square,
        "function": Square.apply,
        "checkpoint": lambda x: checkpoint(lambda x: passes.append(1) or x.square(), x, use_reentrant=False),
    }[through](x)
    assert not _is_spent(loss.grad_fn)
    assert len(passes) <= 1 or not hasattr(torch._C._autograd.SavedTensor, "unpack_hook")
    loss.backward()
    assert _is_spent(loss.grad_fn)


def test_weights_keep_their_places_in_a_flat_buffer_that_was_filled_in_the_order_of_a_set(torch, process):
    orders = iter([(0, 1, 2, 3), (2, 0, 3, 1)])

    def set_up():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
        weights = [list(model.parameters())[place] for place in next(orders)]
        flat = torch.nn.utils.parameters_to_vector(weights).detach()
        torch.nn.utils.vector_to_parameters(flat, weights)
        return {"model": model, "weights": weights, "flat": flat}

    first, second = carried(process, set_up, lambda world: world["flat"].mul_(2))
    assert_same_weights(torch, first["model"], second["model"])
