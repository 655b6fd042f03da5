"""One process draws everything, because TensorFlow is slow to start."""

import json

import pytest
from harness import project, train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = project(tmp_path_factory.mktemp("random"), "fixtures/scripts/tensorflow/randomness.py", "--seed-only")
    outcome = train(folder)
    assert outcome.status == 0, outcome.stderr
    return outcome, json.loads((folder / "found.json").read_text())


@pytest.fixture
def found(run):
    def look_up(name):
        value = run[1][name]
        assert not (isinstance(value, dict) and "error" in value), value["error"]
        return value

    return look_up


def all_differ(values):
    return len(set(map(repr, values))) == len(values) > 1


@pytest.mark.parametrize(
    "pipeline",
    [
        "shuffle",
        "map",
        "map with an op seed",
        "nested function",
        "keras layer",
        "generator",
        "inner shuffle",
        "inner map",
    ],
)
def test_no_two_epochs_or_elements_of_a_random_pipeline_are_alike(found, pipeline):
    epochs = found("passes")[pipeline]
    assert all_differ(epochs)
    assert all(map(all_differ, epochs))


def test_a_dataset_that_a_graph_iterates_is_shuffled_anew_by_each_call(found):
    assert all_differ(found("passes_in_a_graph"))


def test_a_cache_and_a_fixed_shuffle_repeat_themselves(found):
    for first, second in found("fixed_passes"):
        assert first == second != sorted(first)


@pytest.mark.parametrize("case", ["one op seed", "one op seed, two maps", "one shuffle seed"])
def test_equal_op_seeds_still_pair_an_image_with_its_mask(found, case):
    pairs = found("pairs")[case]
    assert all(left == right for left, right in pairs)
    assert all_differ(pairs)


@pytest.mark.parametrize("case", ["no seed", "no seed, one layer", "no seed, one dataset"])
def test_two_views_of_an_element_differ(found, case):
    assert all(left != right for left, right in found("pairs")[case])


@pytest.mark.parametrize(
    ("op", "shape"),
    [
        *((op, [4000]) for op in ("normal", "uniform", "integers", "truncated", "shuffle")),
        ("gamma", [2000, 2]),
        ("poisson", [2000, 2]),
        ("categorical", [2, 2000]),
    ],
)
def test_each_op_keeps_its_shape_and_mean_and_never_repeats(found, op, shape):
    draws = [each[op] for each in found("ops")]
    assert [(each[0], pytest.approx(each[1], abs=0.1)) for each in draws] == [(shape, 1)] * 4
    assert all_differ([each[2] for each in draws])


def test_a_random_crop_needs_no_seed(found):
    assert all_differ([each["box"] for each in found("ops")])


def test_rows_differ_under_vectorized_map_and_map_fn_and_xla(found):
    assert all(map(all_differ, found("rows")))


def test_a_seeded_sampler_moves_on(found):
    assert all_differ(found("samplers"))


def test_the_scripts_own_seed_starts_every_stream_again(found):
    first, again, *others = found("reseeded")
    assert first == again
    assert all_differ([first, *others])


def test_generators_from_the_system_work_under_determinism(found):
    assert all_differ(found("generators"))


def test_a_function_with_random_ops_can_be_exported_after_it_has_run(found):
    assert all_differ(found("exported"))


def test_the_scripts_own_checkpoint_of_an_iterator_works(found):
    rest, again = found("own_checkpoint")
    assert rest == again
    assert len(rest) == 7


def test_a_graph_of_tensorflow_1_needs_no_seed(found):
    assert 0 < found("old_graph") < 1


def test_an_op_with_no_deterministic_form_warns_and_runs_once(run, found):
    assert found("clock") == [True, True, 1]
    assert [line.rpartition(" ")[2] for line in run[0].warnings] == ["[tensorflow-nondeterministic]"] * 2


def test_tensorflow_is_given_nothing_to_complain_of(run):
    assert "UserWarning" not in run[0].stderr
    assert "WARNING:tensorflow" not in run[0].stderr
