import pytest
from harness import assert_resumes

pytestmark = pytest.mark.slow


def test_parameters_in_the_order_of_a_set(tmp_path):
    pytest.importorskip("torch")
    assert_resumes(tmp_path, "fixtures/scripts/state/from_sets.py", (2, 7), how="term")


def test_groups_are_the_same_settings_in_any_order():
    torch = pytest.importorskip("torch")
    from rewriter.adapters.torch.models import OptimizerHandler

    def settings(*rates):
        groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in rates]
        return OptimizerHandler(host=None).settings(torch.optim.SGD(groups, lr=1))

    now = settings(3, 1, 2)
    assert [now] == [str(settings(2, 3, 1))] != [str(settings(2, 3, 4))]
    assert [now] == ["SGD(" + "; ".join(f"lr={n}, momentum=0, dampening=0, weight_decay=0" for n in (3, 1, 2)) + ")"]


def test_a_rate_belongs_to_the_weights_of_its_group():
    torch = pytest.importorskip("torch")
    from rewriter.adapters.torch.models import OptimizerHandler

    def settings(*groups):
        groups = [{"params": list(map(torch.zeros, sizes)), "lr": rate} for sizes, rate in groups]
        return str(OptimizerHandler(host=None).settings(torch.optim.SGD(groups, lr=1)))

    first = settings(([4, 5], 1), ([2], 2), ([3], 3))
    assert first == settings(([5, 4], 1), ([3], 3), ([2], 2)) != settings(([4, 5], 2), ([2], 1), ([3], 3))
