# ruff: noqa: F401, F811 - `project` is an imported fixture
from pathlib import Path

import pytest
from rewriting import project

from rewriter.errors import DetrainError
from rewriter.workspace.settings import (
    FIELDS,
    Interval,
    Settings,
    load_settings,
    parse_interval,
    parse_seed,
    parse_size,
)


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_interval, "90s", Interval(90, None)),
        (parse_interval, " 1.5 Hours", Interval(5400, None)),
        (parse_interval, "200steps", Interval(None, 200)),
        (parse_seed, "0", 0),
        (parse_seed, "Random", "random"),
        (parse_size, "20GB", 20 * 10**9),
        (parse_size, "1.5 KiB", 1536),
    ],
)
def test_values(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("parse", "text"),
    [(parse_interval, text) for text in ("5", "0s", "-1m", "1.5steps", "1,5m", "5ms", "")]
    + [(parse_seed, text) for text in ("-1", "1.0", 2**32, True, "٣")]
    + [(parse_size, text) for text in ("0", "big", "1,000MB")],
)
def test_bad_values(parse, text):
    with pytest.raises(DetrainError, match="is not a"):
        parse(text)


def test_precedence(project, monkeypatch):
    assert load_settings(project.root) == Settings()
    project.write(
        "pyproject.toml", b'\xef\xbb\xbf[tool.detrain-rewrite]\r\nseed = 1\r\nmax-size = "1kB"\r\nsilence = ["a"]'
    )
    assert load_settings(project.root) == Settings(seed=1, max_size=1000, silence=("a",))
    monkeypatch.setenv("DETRAIN_SEED", "")
    assert load_settings(project.root, seed=0).seed == 0
    monkeypatch.setenv("DETRAIN_SEED", "3")
    assert load_settings(project.root, seed=0).seed == 3


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[tool.detrain-rewrite]\nsed = 1", "unknown key 'sed' .* did you mean 'seed'"),
        (b"[tool.detrain-rewrite]\nevery = 5", "pyproject.toml: every in .* is not an interval"),
        (b"[tool.detrain_rewrite]\nseed = 1", r"name the table \[tool.detrain-rewrite\]"),
        (b"[tool.detrain-rewrite\n", "not valid TOML"),
        ("[tool.detrain-rewrite]".encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_table(project, text, message):
    project.write("pyproject.toml", text)
    with pytest.raises(DetrainError, match=message):
        load_settings(project.root)


def test_a_bad_variable_is_named(project, monkeypatch):
    monkeypatch.setenv("DETRAIN_STRICT", "maybe")
    with pytest.raises(DetrainError, match=r"^DETRAIN_STRICT: 'maybe'"):
        load_settings(project.root)


def test_every_setting_is_documented():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    for field, (variable, _) in FIELDS.items():
        assert f"| `{variable}` | `{field.replace('_', '-')}` |" in manual
