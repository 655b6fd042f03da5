"""Keep secrets out of what we store and say.

There are two rules, because the two mistakes cost differently. What is *shown* hides anything that might be a secret.
What is *compared* between runs leaves out only what is certainly a credential, and is stored as a slow, salted hash.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence

HIDDEN = "<hidden>"
_SHORTEST_SECRET = 8

_MAYBE_NAME = re.compile(
    r"(?i)(.*[-_.])?(token|secret|pass(wd|word|phrase)?|pwd?|credentials?|auth|(api|access|secret|private)[-_]?key)"
)
_CERTAIN_NAME = re.compile(
    r"(?i)(?!-*(use|no|with|ask)[-_])(.*[-_.])?"  # After a switch such as `--use-auth-token` comes another argument.
    r"(pass(wd|word|phrase)|(api|access)[-_]?key([-_]id)?|(api|client)[-_]secret"
    r"|(api|access|auth|bot|session|hf|hub|github|gitlab|tracking)[-_]token)|pgpassword"
)
_TOKEN_NAME = re.compile(r"(?i)(.*[-_.])?token")
_KEY_NAME = re.compile(r"(?i).*key")
_RANDOM_TEXT = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z\d]{20})[\w+/=.-]+")
_SETTING = re.compile(r"(?i)[-+]?[\d.]*(e[-+]?\d+)?|true|false|yes|no|on|off|none|null|<.*>|\[.*\]")
# A password in an address, the signature of a signed one, and keys that their issuers mark with a prefix.
_IN_TEXT = re.compile(
    r"(?P<lead>://[^/:@\s]*:)[^/@\s{}]+(?=@)"
    r"|(?P<query>[?&](?i:sig|signature|x-amz-signature|x-goog-signature|access_token|api_?key)=)[^&\s'\"{}]+"
    r"|(?<![\w-])(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|sk-(?=[\w-]*[A-Z])[\w-]{30,}|xox[abp]-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{10,}\.[\w-]{10,}\.[\w-]+)"
)
_NAMED_VALUE = re.compile(
    r"""(?P<lead>(?<![\w.-])(?P<name>[\w.-]+)["']?[ \t]*[:=][ \t]*["']?((?i:bearer|basic) )?)"""
    r"""(?=(?P<value>[^\s"',;&)}]+))"""
)
_HINTS = re.compile(r"pass|pw|key|secret|token|credential|auth")
_ASSIGNED_TEXT = re.compile(
    r"""(?P<lead>\b(?P<name>login\((key|token)|\w+)(["']\]?)?[ \t]*[:=][ \t]*)"""
    r"""(?P<quote>["'])(?P<value>[^"'\\\s{}]+)(?P=quote)"""
)


def is_credential(name: str, value: str) -> bool:
    """Tell whether a variable or option certainly holds a credential. Its name and its value must both say so."""
    if _SETTING.fullmatch(value):
        return False
    return bool(
        _CERTAIN_NAME.fullmatch(name)
        or (_TOKEN_NAME.fullmatch(name) and _RANDOM_TEXT.fullmatch(value))
        or without_keys(value) == HIDDEN
    )


def may_be_secret(name: str, value: str) -> bool:
    is_short_setting = len(value) < 6 and _SETTING.fullmatch(value)
    is_named = _MAYBE_NAME.fullmatch(name) and name not in ("PWD", "OLDPWD") and not is_short_setting
    return is_credential(name, value) or bool(is_named or (_KEY_NAME.fullmatch(name) and _RANDOM_TEXT.fullmatch(value)))


def without_keys(text: str) -> str:
    """Hide the credentials that can be told by their shape alone."""
    return _IN_TEXT.sub(lambda found: (found["lead"] or found["query"] or "") + HIDDEN, text)


def without_secrets(text: str, arguments: Sequence[str], environment: Mapping[str, str]) -> str:
    """Hide, in free text such as an error's message, whatever may be a secret.

    That is a value that the environment, the command line or the text itself gives under a telling name, and a
    credential that can be told by its shape.
    """
    pairs = [*environment.items(), *(word.partition("=")[::2] for word in arguments)]
    pairs += (pair for pair in itertools.pairwise(arguments) if pair[0].startswith("-"))
    secrets = {value for name, value in pairs if len(value) >= _SHORTEST_SECRET and _may_be_secret_cached(name, value)}
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN).replace(repr(secret)[1:-1], HIDDEN)
    for found in reversed(list(_NAMED_VALUE.finditer(text))):
        name, value = found["name"], found["value"]
        if name.lower() == "authorization" or may_be_secret(name, value):
            text = text[: found.end()] + text[found.end() :].replace(value, HIDDEN, 1)
    return without_keys(text)


_may_be_secret_cached = functools.lru_cache(maxsize=1024)(may_be_secret)


def without_keys_in_source(source: bytes) -> bytes:
    """Hide what may be a secret that is written into code or a settings file, as in `api_key = "..."`."""

    def hide(found: re.Match[str]) -> str:
        name, value = found["name"], found["value"]
        is_of_a_tokenizer = _TOKEN_NAME.fullmatch(name) and not is_credential(name, value)
        is_secret = name.startswith("login(") or (may_be_secret(name, value) and not is_of_a_tokenizer)
        return f"{found['lead']}{found['quote']}{HIDDEN}{found['quote']}" if is_secret else found[0]

    text = source.decode("latin-1")
    if _HINTS.search(text.lower()):
        text = _ASSIGNED_TEXT.sub(hide, text)
    return without_keys(text).encode("latin-1")


def to_show(arguments: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Return a command line with whatever may be a secret hidden."""
    return _hide(arguments, environment, may_be_secret)


def to_compare(arguments: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Return a command line with only its certain credentials hidden, since those are rotated."""
    return _hide(arguments, environment, is_credential)


def _hide(arguments: Sequence[str], environment: Mapping[str, str], hides: Callable[[str, str], bool]) -> list[str]:
    # A shell puts `--header $HF_TOKEN` into the arguments, so the environment's secrets are looked for there too.
    secrets = [value for name, value in environment.items() if len(value) >= _SHORTEST_SECRET and hides(name, value)]
    shown = []
    for before, word in zip(["", *arguments], arguments, strict=False):
        name, equals, value = word.partition("=")
        if before.startswith("-") and "=" not in before and not word.startswith("-") and hides(before, word):
            word = HIDDEN
        elif equals and hides(name, value):
            word = f"{name}={HIDDEN}"
        for secret in secrets:
            word = word.replace(secret, HIDDEN)
        shown.append(without_keys(word))
    return shown


class SlowHashes:
    """Salted scrypt hashes, for values that may be secrets. They read `scrypt:SALT:HASH`, so any machine can check one.

    Each costs about 20 ms. New ones take the first salt that was met, so that a folder of runs needs few.
    """

    PREFIX = "scrypt:"

    def __init__(self) -> None:
        self._salt: str | None = None
        self._known: dict[tuple[str, str], str] = {}

    def of(self, value: str) -> str:
        self._salt = self._salt or os.urandom(12).hex()
        return self.salted(self._salt, value)

    def matches(self, stored: str, value: str) -> bool:
        salt = stored.split(":")[1]
        self._salt = self._salt or salt
        return self.salted(salt, value) == stored

    def salted(self, salt: str, value: str) -> str:
        if (salt, value) not in self._known:
            import hashlib  # Most runs need none, and OpenSSL is slow to load.

            data = value.encode(errors="surrogatepass")
            hashed = hashlib.scrypt(data, salt=salt.encode(), n=1 << 13, r=8, p=1, dklen=8)
            self._known[salt, value] = f"{self.PREFIX}{salt}:{hashed.hex()}"
        return self._known[salt, value]
