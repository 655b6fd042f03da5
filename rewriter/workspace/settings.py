"""Settings from the environment, the flags and `[tool.detrain-rewrite]`, in that order of precedence."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rewriter import debug
from rewriter.errors import DetrainError

TABLE = "detrain-rewrite"
# NumPy's legacy seeding and PYTHONHASHSEED both stop at 32 bits.
MAX_SEED = 2**32 - 1

_NUMBER = r"([0-9]+\.?[0-9]*|\.[0-9]+)"
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
}
_SWITCHES = {**dict.fromkeys(("1", "true", "yes", "on"), True), **dict.fromkeys(("0", "false", "no", "off"), False)}


class Interval(NamedTuple):
    """How often to save. Exactly one field is set."""

    seconds: float | None = None
    steps: int | None = None


class Settings(NamedTuple):
    """No data class: these are read before the process starts again, and `dataclasses` is slow to import."""

    seed: int | Literal["random"] = 42
    every: Interval | None = None  # None is five minutes, stretched when saving is slow
    deterministic: bool = True
    strict: bool = False
    resume: str = "auto"
    run: str | None = None
    disable: bool = False
    trace: bool = False
    keep: int | None = None  # None is three, and only the last checkpoint once the run has finished
    max_size: int | None = None
    comment: str | None = None
    tensorboard: bool = False
    profile: str | None = None
    silence: tuple[str, ...] = ()
    outputs: bool = True
    trust: bool = False
    wait: int | None = None
    ignore: tuple[str, ...] = ()
    lease: int = 60
    spool: str | None = None
    cpython: bool = True
    max_outputs: int | None = None
    loop: tuple[str, ...] = ()


def parse_interval(text: object) -> Interval:
    match = re.fullmatch(rf"{_NUMBER}\s*([a-z]+)", str(text).strip().lower())
    if match and float(match[1]) > 0:
        if match[2] in _SECONDS:
            return Interval(seconds=float(match[1]) * _SECONDS[match[2]])
        if match[2] in ("step", "steps") and match[1].isdigit():
            return Interval(steps=int(match[1]))
    raise DetrainError(
        f"{text!r} is not an interval", "give a number above 0 with a unit, as in 90s, 5m, 2h or 200steps"
    )


def parse_seed(text: object) -> int | Literal["random"]:
    word = str(text).strip().lower()
    if word == "random":
        return "random"
    if re.fullmatch(r"[0-9]{1,10}", word) and int(word) <= MAX_SEED:
        return int(word)
    raise DetrainError(f"{text!r} is not a seed", f"give a whole number from 0 to {MAX_SEED}, or random")


def parse_size(text: object) -> int:
    """Return bytes. `GB` is a power of 1000 and `GiB` one of 1024."""
    match = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])(i?))?b?", str(text).strip().lower())
    if match:
        power = " kmgt".index(match[2] or " ")
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
        if size > 0:
            return size
    raise DetrainError(f"{text!r} is not a size", "give one such as 500MB or 20GB")


def _size_or_zero(value: object) -> int:
    return 0 if str(value).strip() == "0" else parse_size(value)


def _switch(value: object) -> bool:
    try:
        return _SWITCHES[str(value).strip().lower()]
    except KeyError:
        raise DetrainError(f"{value!r} is neither on nor off", "give 1 or 0 (true or false)") from None


def _count(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", str(value).strip()):
        raise DetrainError(f"{value!r} is not a count", "give a whole number, 0 or more")
    return int(str(value))


def _seconds(value: object) -> int:
    if not _count(value):
        raise DetrainError(f"{value!r} is too short", "give a whole number of seconds, 1 or more")
    return _count(value)


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise DetrainError(f"{value!r} is not text", "put it in quotes")
    return value


def _resume(value: object) -> str:
    word = _text(value).strip().lower()
    return word if word in ("auto", "never", "force", "last") else _text(value)


def _names(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list) else [value]
    return tuple(name for item in items for name in _text(item).replace(",", " ").split())


def is_function_name(text: str) -> bool:
    """Tell whether the text has the form `package.module:Class.method`."""
    module, _, function = text.partition(":")
    return all(part.isidentifier() for name in (module, function) for part in name.split("."))


def _functions(value: object) -> tuple[str, ...]:
    for name in _names(value):
        if not is_function_name(name):
            raise DetrainError(f"{name!r} does not name a function", "write it as package.module:Class.method")
    return _names(value)


# Field of Settings: (environment variable, parser). The key in pyproject.toml is the field, with dashes.
FIELDS: dict[str, tuple[str, Callable[[object], object]]] = {
    "seed": ("DETRAIN_SEED", parse_seed),
    "every": ("DETRAIN_EVERY", parse_interval),
    "deterministic": ("DETRAIN_DETERMINISTIC", _switch),
    "strict": ("DETRAIN_STRICT", _switch),
    "resume": ("DETRAIN_RESUME", _resume),
    "run": ("DETRAIN_RUN", _text),
    "disable": ("DETRAIN_DISABLE", _switch),
    "trace": ("ENABLE_TRACE", _switch),
    "keep": ("DETRAIN_KEEP", _count),
    "max_size": ("DETRAIN_MAX_SIZE", parse_size),
    "comment": ("DETRAIN_COMMENT", _text),
    "tensorboard": ("DETRAIN_TENSORBOARD", _switch),
    "profile": ("DETRAIN_PROFILE", _text),
    "silence": ("DETRAIN_SILENCE", _names),
    "outputs": ("DETRAIN_OUTPUTS", _switch),
    "trust": ("DETRAIN_TRUST", _switch),
    "wait": ("DETRAIN_WAIT", _count),
    "ignore": ("DETRAIN_IGNORE", _names),
    "lease": ("DETRAIN_LEASE", _seconds),
    "spool": ("DETRAIN_SPOOL", _text),
    "cpython": ("DETRAIN_CPYTHON", _switch),
    "max_outputs": ("DETRAIN_MAX_OUTPUTS", _size_or_zero),
    "loop": ("DETRAIN_LOOP", _functions),
}


def load_settings(
    root: Path, *, seed: int | str | None = None, every: str | None = None, loop: str | None = None
) -> Settings:
    """Return the settings of the project at `root`. An empty variable counts as unset, and named loops add up."""
    path = root / "pyproject.toml"
    given = [
        (field, value, f"{path}: {field.replace('_', '-')} in [tool.{TABLE}]")
        for field, value in _read_table(path).items()
    ]
    flags = {"seed": seed, "every": every, "loop": loop}
    given += [(field, value, f"--{field}") for field, value in flags.items() if value is not None]
    given += [
        (field, os.environ[name], name) for field, (name, _) in FIELDS.items() if os.environ.get(name, "").strip()
    ]
    values: dict[str, Any] = {}
    for field, value, origin in given:
        try:
            parsed: Any = FIELDS[field][1](value)
            values[field] = tuple(dict.fromkeys(values.get(field, ()) + parsed)) if field == "loop" else parsed
        except DetrainError as error:
            raise DetrainError(f"{origin}: {error.cause}", error.remedy) from None
        debug.log(f"{field} is set by {origin}")
    return Settings(**values)


def _read_table(path: Path) -> dict[str, object]:
    try:
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        debug.swallowed()
        return {}
    except OSError as error:
        raise DetrainError(f"cannot read the settings in {path}: {error.strerror}", "make it readable") from None
    # Most projects have no table of ours: spare them the parser's import, and its opinion of their file.
    if b"detrain" not in data.replace(b"\0", b"").lower():
        return {}
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    try:
        tools = tomllib.loads(data.decode("utf-8-sig")).get("tool", {})
    except UnicodeDecodeError:
        raise DetrainError(f"{path} is not UTF-8, which TOML requires", "save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise DetrainError(f"{path} is not valid TOML: {error}", "mend it") from None
    if not isinstance(tools, dict):
        return {}
    for name in tools:
        if name != TABLE and re.sub(r"[^a-z]", "", name.lower()) in ("detrain", "detrainrewrite"):
            raise DetrainError(f"{path}: [tool.{name}] is not read", f"name the table [tool.{TABLE}]")
    table = tools.get(TABLE, {})
    if not isinstance(table, dict):
        raise DetrainError(f"{path}: tool.{TABLE} is not a table", f"write [tool.{TABLE}] with its keys below")
    for key in table:
        if key.replace("-", "_") not in FIELDS:
            import difflib

            keys = [field.replace("_", "-") for field in FIELDS]
            nearest = difflib.get_close_matches(key.lower(), keys, n=1, cutoff=0)[0]
            raise DetrainError(f"{path}: unknown key {key!r} in [tool.{TABLE}]", f"did you mean {nearest!r}?")
    return {key.replace("-", "_"): value for key, value in table.items()}
