"""The place of a text file can be told, and is not disturbed, while a loop takes its lines."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from rewriter.outputs.objects import _newline_of
from rewriter.outputs.position import position_of

NEWLINES = [None, "", "\n", "\r", "\r\n"]


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(
    pieces=st.lists(st.sampled_from(["a", "é", "語", "😀", "\n", "\r", "\r\n", "x" * 40, "語" * 90]), max_size=60),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    newline=st.sampled_from(NEWLINES),
    chunk=st.sampled_from([5, 16, 200, 8192]),
    taken=st.integers(1, 12),
)
def test_position_under_iteration(tmp_path_factory, pieces, encoding, newline, chunk, taken):
    path = tmp_path_factory.getbasetemp() / "lines.txt"
    path.write_bytes("".join(pieces).encode(encoding))
    with open(path, encoding=encoding, newline=newline) as file:
        lines = list(file)
    with (
        open(path, encoding=encoding, newline=newline) as file,
        open(path, encoding=encoding, newline=newline) as again,
    ):
        file._CHUNK_SIZE = chunk
        list(itertools.islice(file, taken))
        again.seek(position_of(file))
        assert list(file) == list(again) == lines[taken:]


def test_an_encoding_that_cannot_be_entered_midway_is_left_undisturbed(tmp_path):
    (tmp_path / "lines.txt").write_text("a\nb\n", encoding="utf-16")
    with open(tmp_path / "lines.txt", encoding="utf-16") as file:
        next(file)
        assert position_of(file) is None
        assert list(file) == ["b\n"]


def test_the_newline_argument_is_found(tmp_path):
    for mode, newline in itertools.product(["w", "r", "a+"], NEWLINES):
        with open(tmp_path / "lines.txt", mode, newline=newline) as file:
            file.write("\n") if mode == "w" else file.read(1)
            assert _newline_of(file) == newline
