"""A file's bytes, text and syntax tree, and edits that leave every other byte alone."""

import ast
import codecs
import re
import stat
import sys
import tokenize
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from rewriter.errors import DetrainError
from rewriter.script.nodes import is_deeper

MAX_BYTES = 10_000_000
MAX_DEPTH = 500

# Not str.splitlines: a form feed or U+2028 does not end a line of Python.
NEWLINE = re.compile(r"\r\n|\r|\n")


class Edit(NamedTuple):
    """Replace `text[start:end]`."""

    start: int
    end: int
    text: str = ""


class Source:
    """A Python file, decoded and parsed. Whatever is wrong with it is raised as an error of one line."""

    def __init__(self, data: bytes, name: str = "<source>") -> None:
        self.data, self.name = data, name
        self._bom = codecs.BOM_UTF8 if data.startswith(codecs.BOM_UTF8) else b""
        self.encoding, self.text = self._decode()
        self.line_starts = [0, *(match.end() for match in NEWLINE.finditer(self.text))]
        self.tree = self.parse()

    def parse(self) -> ast.Module:
        """Return a tree of the caller's own."""
        tree = self._compile(ast.PyCF_ONLY_AST)
        assert isinstance(tree, ast.Module)
        return tree

    def check_compiles(self) -> None:
        """Raise for what the parser lets by and the compiler does not, such as a `return` outside a function."""
        self._compile(0)

    def check_depth(self) -> None:
        if is_deeper(self.tree, MAX_DEPTH):
            raise self._too_deep()

    def line(self, index: int) -> str:
        """Return a line with its ending, counting from 0."""
        ends = self.line_starts[index + 1 : index + 2] or [len(self.text)]
        return self.text[self.line_starts[index] : ends[0]]

    def span(self, node: ast.expr | ast.stmt) -> tuple[int, int]:
        assert node.end_lineno is not None and node.end_col_offset is not None
        return self._offset(node.lineno, node.col_offset), self._offset(node.end_lineno, node.end_col_offset)

    def apply(self, edits: Iterable[Edit]) -> bytes:
        """Splice edits into the original bytes. Insertions at one place keep their order."""
        body = self.data[len(self._bom) :]
        # Some codecs (cp932) read two spellings as one character, so the text is never encoded again as a whole.
        offsets = None if self.encoding == "utf-8" else self._byte_offsets(body)

        def original(start: int, end: int) -> bytes:
            return self.text[start:end].encode() if offsets is None else body[offsets[start] : offsets[end]]

        pieces, done = [self._bom], 0
        for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
            pieces += [original(done, edit.start), edit.text.encode(self.encoding)]
            done = max(done, edit.end)
        return b"".join([*pieces, original(done, len(self.text))])

    def _offset(self, line: int, column: int) -> int:
        # The parser counts columns in bytes of UTF-8, whatever the file's encoding.
        return self.line_starts[line - 1] + len(self.line(line - 1).encode()[:column].decode())

    def _byte_offsets(self, body: bytes) -> list[int]:
        decoder, offsets = codecs.getincrementaldecoder(self.encoding)(), [0]
        for index in range(len(body)):
            offsets += [index + 1] * len(decoder.decode(body[index : index + 1], index + 1 == len(body)))
        offsets[-1] = len(body)
        return offsets

    def _decode(self) -> tuple[str, str]:
        data, name = self.data, self.name
        if name.endswith(".ipynb") or (re.match(rb'\s*\{\s*"', data) and b'"nbformat"' in data):
            raise DetrainError(f"{name} is a notebook; export a script with `jupyter nbconvert --to script`")
        if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise DetrainError(f"{name} is saved as UTF-16, which Python cannot run; save it as UTF-8")
        if b"\0" in data:
            raise DetrainError(f"{name} is a binary file; give the script's Python source")
        try:
            # A cookie's own line may hold bytes of the encoding that it names.
            first = (re.sub(rb"[\x80-\xff]", b"?", line) for line in data[len(self._bom) :].splitlines(True)[:2])
            encoding = codecs.lookup(tokenize.detect_encoding(lambda: next(first, b""))[0]).name
            if self._bom and encoding != "utf-8":
                raise SyntaxError(f"it starts with UTF-8's mark but declares {encoding}")
            return encoding, data[len(self._bom) :].decode(encoding)
        except UnicodeDecodeError as error:
            line = len(data[: len(self._bom) + error.start + 1].splitlines())
            raise DetrainError(
                f"{name}:{line} is not valid {error.encoding}; save it as UTF-8, or declare its encoding on line 1"
            ) from None
        except (SyntaxError, LookupError, UnicodeError) as error:
            raise DetrainError(f"{name} cannot be decoded ({error}); mend its `coding` line") from None

    def _compile(self, flags: int) -> object:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return compile(NEWLINE.sub("\n", self.text), "<source>", "exec", flags, dont_inherit=True)
        except (RecursionError, MemoryError):
            raise self._too_deep() from None
        except (SyntaxError, ValueError) as error:
            where = f"{self.name}:{getattr(error, 'lineno', None) or 1}"
            cause = str(getattr(error, "msg", error))
            if re.search("Missing parentheses in call|exception types must be paren|leading zeros", cause):
                raise DetrainError(f"{where} looks like Python 2 ({cause}); port it to Python 3 first") from None
            version = f"{sys.version_info.major}.{sys.version_info.minor}"
            raise DetrainError(f"{where}: syntax error for Python {version} ({cause}); mend that first") from None

    def _too_deep(self) -> DetrainError:
        return DetrainError(
            f"{self.name} is nested past the limit of {MAX_DEPTH} levels; split its longest expression or elif chain"
        )


def read_bytes(path: Path, name: str) -> bytes:
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise DetrainError(f"{name} is not a regular file; give a Python script")
        if status.st_size > MAX_BYTES:
            raise DetrainError(f"{name} is past the limit of {MAX_BYTES // 10**6} MB; move its data to another file")
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        raise DetrainError(f"{name} does not exist; check the path") from None
    except OSError as error:
        raise DetrainError(f"cannot read {name} ({error.strerror}); check the path and its permissions") from None
