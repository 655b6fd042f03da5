"""The manual is true: its tutorial runs, its links lead somewhere, and its reference is whole."""

import argparse
import functools
import importlib
import inspect
import re
from pathlib import Path

import pytest
from guides import follow
from markdown_it import MarkdownIt

import rewriter.runtime
from rewriter.cli.main import COMMANDS
from rewriter.diagnose import Tracer

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")])
INTERNAL_VARIABLES = {"DETRAIN_LAUNCH"}  # From `run` to the processes that it starts.
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def text_of(page):
    return page.read_text(encoding="utf-8")


@functools.cache
def blocks_of(page):
    return MarkdownIt().enable("table").parse(text_of(page))


def links_in(page):
    spans = [span for block in blocks_of(page) for span in block.children or ()]
    targets = [span.attrs.get("href") or span.attrs.get("src") for span in spans]
    return [target for target in targets if target and not re.match(r"[a-z]+:", target)]


def anchors_of(page):
    """As GitHub makes them from the headings."""
    blocks = blocks_of(page)
    headings = [blocks[index + 1] for index, block in enumerate(blocks) if block.type == "heading_open"]
    titles = ["".join(span.content for span in heading.children) for heading in headings]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def is_dead(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return not target.exists() or bool(anchor and anchor not in anchors_of(target))


@functools.cache
def sources():
    return [text_of(path) for path in (ROOT / "rewriter").rglob("*.py")]


def found_in_source(pattern):
    return {found for source in sources() for found in re.findall(pattern, source)}


def test_the_tutorial_runs_as_it_is_written(tmp_path):
    words = follow(DOCS / "tutorial.md", tmp_path)
    assert 0 < int(words["step"]) < 290
    assert re.fullmatch("[0-9a-f]{12}", words["digest"])


@pytest.mark.parametrize(
    ("session", "complaint"),
    [
        ("$ echo one\ntwo", "The page shows"),
        ("$ echo one; echo two\none", "The page shows"),
        ("$ echo one\n<word>\n$ echo two\n<word>", "The page shows"),
        ("$ false", "exited 1"),
        ("$ false\n$ echo $?\n0", "The page shows"),
        ("$ exit\n$ true", "the shell ended"),
    ],
)
def test_a_guide_that_is_wrong_fails(tmp_path, session, complaint):
    page = tmp_path / "guide.md"
    page.write_text(f"```console\n{session}\n```\n")
    with pytest.raises(AssertionError, match=complaint):
        follow(page, tmp_path)


@each_page
def test_links_and_anchors_exist(page):
    assert [link for link in links_in(page) if is_dead(page, link)] == []


@each_page
def test_the_paths_that_a_page_names_exist(page):
    paths = re.findall(r"(?<![\w./-])(?:rewriter|tests|fixtures|benchmarks|examples)/[\w./*-]*[\w*]", text_of(page))
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_files_in_the_walks_of_the_architecture_page_exist():
    paths = re.findall(r"`(\w+/[\w./]*)`", text_of(DOCS / "architecture.md"))
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "rewriter" / path).exists()] == []


def test_the_pages_that_the_code_names_exist():
    links = found_in_source(r"\bdocs/([\w-]+\.md(?:#[\w-]+)?)")
    assert links
    assert [link for link in links if is_dead(DOCS / "README.md", link)] == []


def test_the_index_lists_every_page():
    listed = {link.partition("#")[0] for link in links_in(DOCS / "README.md")}
    assert {page.name for page in DOCS.glob("*.md")} - listed == {"README.md"}


def commands_in(name, parser):
    """Yield each command that can be run, with its options."""
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for word, subparser in action.choices.items():
                yield from commands_in(f"{name} {word}", subparser)
            return
    yield name, {flag for action in parser._actions for flag in action.option_strings} - {"-h", "--help"}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_is_documented_with_just_its_options(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"rewriter.cli.{command}").add_arguments(parser)
    sections = dict(re.findall(r"^## ([^\n]+)\n(.*?)(?=^## |\Z)", text_of(DOCS / "commands.md"), re.M | re.S))
    for name, options in commands_in(command, parser):
        assert name in sections, f"docs/commands.md has no section on `{name}`"
        first_cells = " ".join(re.findall(r"^\| ([^|]+)\|", sections[name], re.M))
        assert set(re.findall(r"`(--?[a-z][a-z-]*)", first_cells)) == options, name


def test_each_variable_is_documented():
    variables = found_in_source(r'"(DETRAIN_[A-Z_]+)"') - INTERNAL_VARIABLES
    assert variables == set(re.findall(r"^\| `(DETRAIN_[A-Z_]+)`", text_of(DOCS / "settings.md"), re.M))


def test_each_warning_is_documented():
    names = found_in_source(r'\bwarn\(\s*"([a-z-]+)",')
    assert "unsaved" in names
    assert names - set(re.findall(r"^\| `([a-z-]+)`", text_of(DOCS / "messages.md"), re.M)) == set()


@pytest.mark.parametrize("name", [*rewriter.runtime.__all__, "Tracer", "watch", "opaque", "run", "run_module"])
def test_the_public_api_is_documented_with_its_signatures(name):
    function = Tracer if name == "Tracer" else getattr(Tracer, name, None) or getattr(rewriter.runtime, name)
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    signature = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert f"`{name}{signature}`" in text_of(DOCS / "api.md")


def test_the_workflow_calls_targets_that_exist():
    called = set(re.findall(r"run: make ([\w-]+)", text_of(ROOT / ".github" / "workflows" / "ci.yml")))
    assert set(re.findall(r"^make ([\w-]+)", text_of(ROOT / ".ci" / "run"), re.M)) <= called
    assert called <= set(re.findall(r"^([\w-]+):", text_of(ROOT / "Makefile"), re.M))
