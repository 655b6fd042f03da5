"""The interface for adapters, and plug-ins that other packages offer through it."""

import ast
import contextlib
import importlib.metadata
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap

import pytest
from harness import ROOT, assert_resumes, environment, project, reference, train
from worlds import bare_process

from rewriter import plugin
from rewriter.process import adapters

EXAMPLE = ROOT / "examples" / "plugin"
ADAPTERS = ROOT / "rewriter" / "adapters"
LIBRARY = EXAMPLE / "library"

SCRIPT = """
    import dicebox, report
    dicebox.set_state(7)
    weight = 0.0
    for epoch in range(3):
        deck = dicebox.Deck(4)
        for step in range(4):
            loss = (weight - deck.draw() - dicebox.roll(1000) / 1000) ** 2
            weight -= 0.01 * loss
            report.step(loss, weight)
    report.result(weight)
"""
LOOPS = ("--loop", "train.py:5", "--loop", "train.py:7")


def path_with(*folders):
    return os.pathsep.join(map(str, (ROOT / "fixtures" / "lib", *folders)))


def offer(site, name, source, value=None, library="dicebox"):
    """Leave in `site` what installing a plug-in would."""
    metadata = site / f"{name}-2.0.dist-info"
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 2.0\n")
    (metadata / "entry_points.txt").write_text(f"[detrain.adapters]\n{library} = {value or name}\n")
    (site / f"{name}.py").write_text(textwrap.dedent(source))
    return site


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The example, built and installed by pip, with no index."""
    folder = tmp_path_factory.mktemp("example")
    source = shutil.copytree(EXAMPLE, folder / "source")
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", *offline, "--target", folder / "site", source], check=True
    )
    return folder / "site"


def test_it_is_the_example_plug_in_that_makes_a_resume_exact(tmp_path, installed):
    with_it = path_with(LIBRARY, installed)
    whole, _ = assert_resumes(tmp_path, SCRIPT, [6, 10], how="kill", seeded=True, flags=LOOPS, PYTHONPATH=with_it)

    without = project(tmp_path / "without", SCRIPT, *LOOPS)
    stopped = train(without, stop_at=whole.steps[5], how="term", PYTHONPATH=path_with(LIBRARY))
    assert stopped.steps == whole.steps[:6]
    resumed = train(without, PYTHONPATH=path_with(LIBRARY))
    assert resumed.resumed and resumed.result != whole.result


def test_a_resume_finds_the_recipes_of_a_library_that_was_imported_inside_the_loop(tmp_path, installed):
    script = """
        import report
        weight, decks = 0.0, []
        for step in range(6):
            import dicebox
            decks.append(dicebox.Deck(9))
            loss = sum(deck.draw() for deck in decks) + dicebox.roll(1000)
            weight -= 0.01 * loss
            report.step(loss, weight)
        report.result(weight)
    """
    flags = ("--loop", "train.py:4")
    assert_resumes(tmp_path, script, [2, 4], how="term", flags=flags, PYTHONPATH=path_with(LIBRARY, installed))


FITS = "import library, report\nmodel = library.Model()\nmodel.fit(epochs=6)\nreport.result(model.weight)\n"


def guides_trainer(site):
    """Offer the guide's adapter as `driver`, with a library for it."""
    page = (ROOT / "docs" / "plugins.md").read_text(encoding="utf-8")
    adapter = re.search(r"## Drive a library's own loop.*?```python\n(.*?)```", page, re.DOTALL)[1]
    offer(site, "driver", f"import library\n{adapter}", library="library")
    library = """
        import random, report
        class Model:
            weight = 0.0
            def run_epoch(self, epoch):
                self.weight += random.random()
                report.step(epoch, self.weight)
            def fit(self, epochs):
                for epoch in range(epochs):
                    self.run_epoch(epoch)
    """
    (site / "library.py").write_text(textwrap.dedent(library))
    return site


def test_the_guides_trainer_saves_a_librarys_own_loop(tmp_path):
    site = guides_trainer(tmp_path / "site")
    assert_resumes(tmp_path, FITS, [3], how="term", flags=("--loop", "train.py:3"), PYTHONPATH=path_with(site))


def test_a_trainer_that_forgets_to_restore_stops_and_keeps_the_checkpoint(tmp_path):
    site = guides_trainer(tmp_path / "site")
    options = {"every": 1, "PYTHONPATH": path_with(site), "PYTHONDONTWRITEBYTECODE": "1"}
    folder = project(tmp_path / "project", FITS, "--loop", "train.py:3")
    steps = reference(folder, **options).steps
    train(folder, stop_at=steps[2], how="term", **options)
    adapter = (site / "driver.py").read_text()
    (site / "driver.py").write_text(adapter.replace("loop.restore()", "True"))
    faulty = train(folder, **options)
    assert faulty.status == 2 and "without calling `restore`" in faulty.stderr, faulty.stderr
    (site / "driver.py").write_text(adapter)
    assert train(folder, **options).steps == steps[3:]


def test_a_plug_in_waits_for_its_library_and_seeds_spawned_children(tmp_path, installed):
    script = """
        import multiprocessing, sys, report

        def roll(results):
            import dicebox
            results.put(dicebox.roll(2**32))

        if __name__ == "__main__":
            context = multiprocessing.get_context("spawn")
            results = context.SimpleQueue()
            for _ in range(2):
                context.Process(target=roll, args=(results,)).start()
                report.step(results.get())
            assert not {"dicebox", "detrain_dicebox", "importlib.metadata"} & sys.modules.keys()
            report.result()
    """
    folder, path = project(tmp_path, script, "--seed-only"), path_with(LIBRARY, installed)
    assert reference(folder, PYTHONPATH=path).steps == reference(folder, PYTHONPATH=path).steps


def test_a_resume_without_the_plug_in_says_so(tmp_path, installed):
    script = """
        import dicebox, report
        for step in range(4):
            report.step(step)
    """
    folder, path = project(tmp_path, script, "--loop", "train.py:3"), path_with(LIBRARY, installed)
    train(folder, stop_at=train(folder, PYTHONPATH=path).steps[1], how="term", PYTHONPATH=path)
    resumed = train(folder, PYTHONPATH=path_with(LIBRARY))
    assert resumed.status == 0 and "detrain-dicebox 1.0, a plug-in for dicebox" in resumed.warnings[0]


BROKEN = {
    "a syntax error": "def install(",
    "no install": "",
    "an exit": "import sys; sys.exit('needs a licence')",
    "install raises": "import dicebox\ndef install(host): host.patch(dicebox, 'roll', None); 1 / 0",
    "a class for a handler": "import dicebox\ndef install(host): host.register(dicebox.Deck, dict)",
    "a wrapper raises": "import dicebox\ndef install(host): host.wrap(dicebox, 'roll', lambda f, n: f(n) / 0)",
    "an observer raises": "def install(host): host.observe(entered=lambda: 1 / 0)",
    "a read raises": "def install(host): host.add_global_state('dice', lambda: 1 / 0, print)",
}


@pytest.fixture(scope="module")
def plain_steps(tmp_path_factory):
    folder = project(tmp_path_factory.mktemp("plain"), SCRIPT, instrument=False)
    return reference(folder, PYTHONPATH=path_with(LIBRARY)).steps


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_plug_in_gets_one_warning_and_training_goes_on(tmp_path, plain_steps, fault):
    site = offer(tmp_path / "site", "shaky", BROKEN[fault])
    run = train(project(tmp_path / "project", SCRIPT, *LOOPS), PYTHONPATH=path_with(LIBRARY, site))
    assert (run.status, run.steps) == (0, plain_steps), run.stderr
    assert len(run.warnings) == 1 and "shaky 2.0" in run.warnings[0], run.stderr


RAISING = {
    "a chooser raises": "lambda deck: 1 / 0",
    "a read raises": "type('H', (TypeHandler,), {'read': lambda *_: 1 / 0, 'write': print})()",
}


@pytest.mark.parametrize("handler", RAISING.values(), ids=RAISING)
def test_a_handler_that_raises_costs_the_checkpoints_and_not_the_training(tmp_path, plain_steps, handler):
    source = f"import dicebox\nfrom rewriter.plugin import *\ndef install(host): host.register(dicebox.Deck, {handler})"
    site = offer(tmp_path / "site", "shaky", source)
    run = train(project(tmp_path / "project", SCRIPT, *LOOPS), PYTHONPATH=path_with(LIBRARY, site))
    assert (run.status, run.steps) == (0, plain_steps), run.stderr
    assert run.warnings and all("shaky" in line for line in run.warnings), run.stderr


def handler_with(*methods, base=plugin.TypeHandler, **members):
    return type("Mine", (base,), {**dict.fromkeys(methods, print), **members})()


@pytest.mark.parametrize("classes", [complex, "dicebox.Deck"])
@pytest.mark.parametrize(
    ("handler", "complaint"),
    [
        (handler_with("read", "recipe"), "Mine has `read` but no `write`"),
        (handler_with("write", "recipe"), "Mine has `write` but no `read`"),
        (handler_with("size", "fetch", base=plugin.Memory), "Mine needs `size`, and either"),
        (handler_with("address", base=plugin.Memory), "Mine needs `size`, and either"),
        (handler_with("read", "write", base=object), "Mine is not a subclass of TypeHandler"),
        (plugin.Instance, "not the class Instance"),
        (handler_with("read", "write"), None),
        (handler_with("recipe"), None),
        (handler_with("read", frozen=True), None),
        (handler_with("write", base=plugin.Instance), None),
        (handler_with("size", "address", base=plugin.Memory), None),
        (handler_with("size", "fetch", "put", base=plugin.Memory), None),
    ],
)
def test_register_refuses_a_handler_that_could_not_restore(classes, handler, complaint):
    process = bare_process()
    with pytest.raises(TypeError, match=complaint) if complaint else contextlib.nullcontext():
        plugin.Host(process).register(classes, handler)
    process.close()


@pytest.mark.parametrize("handler", ["Half()", "lambda deck: Half()"])
def test_a_handler_with_no_write_is_named_before_a_resume_depends_on_it(tmp_path, plain_steps, handler):
    source = f"""
        import dicebox
        from rewriter.plugin import TypeHandler
        class Half(TypeHandler):
            def read(self, obj): return dict(cards=tuple(obj.peek()))
        def install(host): host.register(dicebox.Deck, {handler})
    """
    site = offer(tmp_path / "site", "shaky", source)
    run = train(project(tmp_path / "project", SCRIPT, *LOOPS), PYTHONPATH=path_with(LIBRARY, site))
    assert (run.status, run.steps) == (0, plain_steps), run.stderr
    assert "Half has `read` but no `write`" in run.warnings[0], run.stderr


def test_a_global_state_that_is_given_as_a_value_is_refused():
    process = bare_process()
    with pytest.raises(TypeError, match="takes functions"):
        plugin.Host(process).add_global_state("dice", 7, print)
    process.close()


def test_a_plug_in_that_cannot_restore_its_state_is_named(tmp_path, plain_steps):
    site = offer(tmp_path / "site", "shaky", "def install(host): host.add_global_state('dice', int, lambda _: 1 / 0)")
    folder, path = project(tmp_path / "project", SCRIPT, *LOOPS), path_with(LIBRARY, site)
    train(folder, stop_at=plain_steps[3], how="term", PYTHONPATH=path)
    resumed = train(folder, PYTHONPATH=path)
    assert resumed.status == 0 and any("shaky 2.0" in line for line in resumed.warnings), resumed.stderr


def test_a_library_gets_one_adapter(tmp_path):
    says = "def install(host): host.say(__name__ + ' is in')"
    offer(tmp_path / "early", "second", says)
    offer(tmp_path / "late", "first", says.replace("install", "begin"), "first:begin")
    offer(tmp_path / "late", "rival", says, library="sqlite3")
    offer(tmp_path / "late", "second", says)  # The same distribution again, which is no rival.
    folder = project(tmp_path / "project", "import dicebox, sqlite3\n", "--seed-only")
    run = train(folder, PYTHONPATH=path_with(LIBRARY, tmp_path / "early", tmp_path / "late"))
    assert re.findall(r"(\w+) is in", run.stderr) == ["first"]
    assert [re.findall(r"(\w+) 2.0 is not used", line) for line in run.warnings] == [["second"], ["rival"]]


def test_a_plug_in_announces_the_files_that_its_library_writes_from_c(tmp_path):
    """`trace` takes back what the script wrote, which it can do only for a call that it heard of."""
    site = offer(tmp_path / "site", "adapter", "from rewriter.plugin import Writer\n", library="scribe")
    with (site / "adapter.py").open("a") as file:
        file.write("WRITERS = {'scribe': [Writer('dump', 0, 'path')]}\ndef install(host): pass\n")
    (site / "scribe.py").write_text("import ctypes\ndef dump(path): ctypes.CDLL(None).truncate(path.encode(), 0)\n")
    folder = project(tmp_path / "project", "import scribe\nscribe.dump('model.bin')\n", instrument=False)
    (folder / "model.bin").write_text("precious")
    train(folder, command=(sys.executable, "-m", "rewriter", "trace", "train.py"), PYTHONPATH=path_with(site))
    assert (folder / "model.bin").read_text() == "precious"
    train(folder, PYTHONPATH=path_with(site))
    assert (folder / "model.bin").read_text() == ""


def test_doctor_tries_each_plug_in(tmp_path, installed):
    site = offer(tmp_path / "site", "shaky", "1 / 0", library="colorsys")
    command = [sys.executable, "-m", "rewriter", "doctor", "--json", "mxnet"]
    env = environment(PYTHONPATH=path_with(LIBRARY, installed, site))
    report = json.loads(subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, check=True).stdout)
    rows = [(row["name"], row["module"], row["adapter"]) for row in report["plugins"]]
    assert rows == [("shaky 2.0", "colorsys", "does not fit"), ("detrain-dicebox 1.0", "dicebox", "fits")]
    assert any("ZeroDivisionError" in each["problem"] for each in report["problems"])


def test_doctor_lays_each_problem_to_its_own_library(tmp_path):
    """`dice` imports two libraries with problems of their own, and the name of one begins with its name."""
    site = offer(tmp_path / "site", "sound", "def install(host): pass", library="dice")
    offer(site, "shaky", "1 / 0", library="dice_extras")
    offer(site, "rival", "def install(host): pass", library="sqlite3")
    (site / "dice.py").write_text("import dice_extras, sqlite3\n")
    (site / "dice_extras.py").write_text("")
    command = [sys.executable, "-m", "rewriter", "doctor", "mxnet"]
    env = environment(PYTHONPATH=path_with(site))
    shown = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, check=True, text=True).stdout
    verdicts = dict(re.findall(r"^(\w+) 2.0 +\w+ +ok +(.*)", shown, re.MULTILINE))
    assert verdicts == {"sound": "fits", "shaky": "does not fit", "rival": "does not fit"}
    assert re.findall(r"problem: (\w+) 2.0: the plug-in (\w+)", shown) == [("shaky", "shaky"), ("rival", "rival")]


def test_our_reader_of_entry_points_agrees_with_pythons(tmp_path, installed, monkeypatch):
    (tmp_path / "Odd.Name.egg-info").mkdir()
    (tmp_path / "Odd.Name.egg-info" / "PKG-INFO").write_text("Name: Odd.Name\n")
    text = "[console_scripts]\nx = y:z\n\n[detrain.adapters]\n# a = b\na.b=pkg.mod : Cls.install [extra]\n[next]\nc = d"
    (tmp_path / "Odd.Name.egg-info" / "entry_points.txt").write_text(text)
    monkeypatch.setattr(sys, "path", [str(tmp_path), str(installed), str(tmp_path / "absent"), *sys.path])
    theirs = {
        (each.name, each.module, each.attr or "") for each in importlib.metadata.entry_points(group=adapters.GROUP)
    }
    assert {each[:3] for each in adapters.plugins()} == theirs >= {("a.b", "pkg.mod", "Cls.install")}


def test_closing_the_run_undoes_what_an_adapter_did():
    process, library, undone = bare_process(), type("Library", (), {"size": 1, "run": lambda: "stock"}), []
    host = plugin.Host(process)
    host.patch(library, "size", 2)
    host.wrap(library, "run", lambda original: f"wrapped {original()}")
    host.setenv("DICEBOX_MODE", "fair")
    host.on_undo(lambda: undone.append(True))
    assert (library.size, library.run(), os.environ["DICEBOX_MODE"]) == (2, "wrapped stock", "fair")
    process.close()
    assert (library.size, library.run(), os.environ.get("DICEBOX_MODE"), undone) == (1, "stock", None, [True])


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Import):
            yield from (each.name for each in node.names)


def test_our_adapters_use_only_the_public_interface():
    public = {f"rewriter.plugin.{name}" for name in plugin.__all__}
    for file in ADAPTERS.rglob("*.py"):
        ours = {name for name in imports_of(file) if re.match(r"rewriter\b(?!\.adapters)", name)}
        assert ours <= public, file
        assert not re.search(r"host\._(?!host)", file.read_text()), file
    assert not hasattr(plugin.Host(bare_process()), "session")


def test_every_adapter_with_writers_is_listed():
    from rewriter.adapters import WITH_WRITERS

    files = [file for file in ADAPTERS.rglob("*.py") if re.search("^WRITERS", file.read_text(), re.MULTILINE)]
    assert {file.relative_to(ADAPTERS).parts[0].removesuffix(".py") for file in files} == set(WITH_WRITERS)


def test_every_public_name_is_in_the_reference():
    page = (ROOT / "docs" / "plugins.md").read_text(encoding="utf-8")
    named = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", page.partition("\n## Reference")[2]))))
    classes = [plugin.Host, plugin.Iteration, plugin.TypeHandler, plugin.Memory, plugin.TaskRng, plugin.WorkerState]
    classes.append(plugin.LoopDriver)
    members = {name for cls in (*classes, plugin.FileHolder) for name in vars(cls) if not name.startswith("_")}
    events = set(inspect.signature(plugin.Host.observe).parameters) - {"self"}
    assert {*plugin.__all__, *members, *events, *plugin.Writer._fields} - named == set()
    assert set(re.findall(r"`host\.(\w+)", page)) <= set(vars(plugin.Host))


def test_the_guide_shows_the_example_as_it_is():
    page = (ROOT / "docs" / "plugins.md").read_text(encoding="utf-8")
    assert (EXAMPLE / "detrain_dicebox.py").read_text() in page
