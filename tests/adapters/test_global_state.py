"""RNGs and stores that are global to a library."""

import shutil
import subprocess

import pytest
from harness import assert_resumes, project, reference, train

SCRIPTS = "fixtures/scripts/libraries"


def training(set_up, drawn):
    """A script whose every step reports the expression `drawn`."""
    return (
        f"import numpy as np\nimport report\n{set_up}\nweights = np.zeros(2)\nfor step in range(6):\n"
        f"    gradient = np.ones(2)\n    weights -= 0.1 * gradient\n    report.step(weights, {drawn})\n"
        "report.result(weights)\n"
    )


@pytest.mark.slow
def test_numba_resumes_in_the_main_thread_in_parallel_threads_and_in_pools(tmp_path):
    options = {"NUMBA_NUM_THREADS": 3, "NUMBA_THREADING_LAYER": "workqueue"}
    assert_resumes(tmp_path, f"{SCRIPTS}/compiled.py", [5], every=2, **options)


@pytest.mark.slow
def test_numba_keeps_a_seeded_scripts_numbers_and_warns_of_a_thread_that_lives_on(tmp_path):
    set_up = """
import numba
from concurrent.futures import ThreadPoolExecutor
@numba.njit
def draw(seed):
    if seed:
        np.random.seed(seed)
    return np.random.random()
draw(7)
assert draw(0) == np.random.RandomState(7).random(2)[1]
lone = ThreadPoolExecutor(1)
"""
    run = reference(project(tmp_path, training(set_up, "lone.submit(draw, 0).result()")), warns=True)
    assert len(run.warnings) == 1 and "ThreadPoolExecutor" in run.warnings[0] and "[library-random]" in run.warnings[0]


@pytest.mark.slow
def test_a_seed_from_the_system_is_repeated_with_numba_imported(tmp_path):
    set_up = (
        "import os, numba\nrng = np.random.default_rng(int.from_bytes(os.urandom(4), 'little'))\ndata = rng.random(99)"
    )
    folder = project(tmp_path, training(set_up, "data[step] if step < 4 else os._exit(9)"))
    first, second = train(folder, every=3), train(folder, every=3)
    assert second.steps and second.steps == first.steps[-len(second.steps) :]


def test_opencv_and_the_c_library_keep_their_numbers_and_resume(tmp_path):
    assert_resumes(tmp_path, f"{SCRIPTS}/native.py", [3, 7], seeded=True)


NOISE = """
import cv2
def noise(_=0):
    return cv2.randu(np.zeros(1), 0, 1)[0]
"""


def test_a_seed_that_the_user_chose_reaches_opencv(tmp_path):
    folder = project(tmp_path, training(NOISE, "noise()"))
    first, second, again = (reference(folder, DETRAIN_SEED=seed).steps for seed in (1, 2, 1))
    assert first == again and set(first).isdisjoint(second)


def test_each_task_in_a_pool_has_its_own_stream_of_opencv(tmp_path):
    set_up = f"""{NOISE}
import multiprocessing.pool
pools, seen = (multiprocessing.get_context("fork").Pool(2), multiprocessing.pool.ThreadPool(2)), []
def drawn():
    seen.extend(number for pool in pools for number in pool.map(noise, range(4)))
    assert len(set(seen)) == len(seen)
    return seen
"""
    assert_resumes(tmp_path, training(set_up, "drawn()"), [4])


@pytest.mark.parametrize(("drawn", "warns"), [("noise()", True), ("cv2.blur(np.eye(3), (2, 2))", False)])
def test_an_opencv_that_hides_its_rng_is_warned_of_only_if_the_loop_draws(tmp_path, drawn, warns):
    hidden = "import os\nos.sysconf = lambda name, real=os.sysconf: 0 if name == 'SC_THREAD_KEYS_MAX' else real(name)"
    folder = project(tmp_path / "ours", training(hidden + NOISE + "noise()", drawn))
    run = reference(folder, warns=warns)
    assert any("cv2.randu" in line for line in run.warnings) == warns
    assert run.steps == train(folder, DETRAIN_DISABLE=1).steps


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_projects_own_c_code_resumes_with_its_rand(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "noise.c").write_text("#include <stdlib.h>\nint noise(void) { return rand(); }\n")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "noise.so", "noise.c"], cwd=source, check=True)
    (source / "train.py").write_text(training("import ctypes\nlibrary = ctypes.CDLL('./noise.so')", "library.noise()"))
    assert_resumes(tmp_path, source, [4], seeded=True, warns=True)  # C code may have other state too.


@pytest.mark.slow
def test_pyros_store_resumes_with_workers_that_draw_from_numba_and_opencv(tmp_path):
    assert_resumes(tmp_path, f"{SCRIPTS}/variational.py", [7], every=2)


OTHERS = {
    "faker": ("from faker import Faker", "Faker().name()"),
    "imgaug": ("import imgaug.augmenters as iaa", "iaa.Add((0, 200))(image=np.zeros((1, 1), np.uint8))"),
    "mlx": ("import mlx.core as mx", "mx.random.uniform().item()"),
    "monai": ("from monai.transforms import RandGaussianNoise", "RandGaussianNoise(1)(np.zeros(2))"),
    "polars": (
        "import polars as pl\ntable = pl.DataFrame({'x': range(99)})",
        "table.sample(3)['x'].shuffle().to_list()",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("library", OTHERS)
def test_the_global_rng_of_an_optional_library_resumes(tmp_path, library):
    pytest.importorskip(library)
    assert_resumes(tmp_path, training(*OTHERS[library]), [4])


@pytest.mark.slow
def test_polars_warns_where_its_own_rng_must_be_used(tmp_path):
    pytest.importorskip("polars")
    set_up = "import polars as pl\npl.set_random_seed(1)\ntable = pl.DataFrame({'x': range(99)}).sample(50)"
    reference(project(tmp_path / "healthy", training(set_up, "table.sample(3, seed=step)['x'].to_list()")))
    folder = project(tmp_path / "drawing", training(set_up, "table.sample(3)['x'].to_list()"))
    run = reference(folder, warns=True)
    assert "Polars" in run.warnings[0] and run.steps == train(folder, DETRAIN_DISABLE=1).steps
