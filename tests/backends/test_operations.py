"""Paging, encodings and patterns, which are the same code for every backend."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkback import StateBackend
from forkback.backends import operations as tools
from forkback.backends.protocol import FileError, Files, Scope
from forkback.backends.text import decode
from tests.support.properties import untimed


def holding(data: bytes) -> Files:
    return StateBackend().bind(Scope(files={"/f": data}))


def test_pages_say_how_to_go_on():
    files = holding(b"a\nb\x0cb\nc\nd")
    assert tools.read_file(files, "f", 1, 2).split("\n") == [
        "     2\tb\x0cb",
        "     3\tc",
        "[Lines 2 to 3 of 4. Go on with offset=3.]",
    ]
    assert tools.read_file(files, "f", 3) == "     4\td"
    for offset, limit, message in [(4, 1, "has 4 lines"), (-1, 1, "from 0"), (0, 0, "at least 1")]:
        with pytest.raises(FileError, match=message):
            tools.read_file(files, "f", offset, limit)


def test_results_are_bounded_and_the_cut_is_stated():
    files = holding((b"y" * 999 + b"\n") * 900 + b"z" * 999_997 + b"END")
    outputs = {
        "Go on with offset=49.]": tools.read_file(files, "f"),
        "z\n[Lines 901 to 901 of 901. Go on with offset=901.]": tools.read_file(files, "f", 900),
        "zEND": tools.read_file(files, "f", 919),
        "Narrow the search.]": tools.grep(files, "y", output_mode="content"),
    }
    for ending, output in outputs.items():
        assert output.endswith(ending)
        assert len(output) < 51_000


def test_grep_shows_the_part_of_a_long_line_that_matches():
    files = holding(b"a" * 90_000 + b"needle" + b"b" * 10)
    hit = tools.grep(files, "needle", output_mode="content")
    assert hit == f"/f:1:{'a' * 500}needle{'b' * 10} [Characters 89501 to 90016 of 90016.]"


@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        (b"a\r\nb\r\n", "a\nb", "x\ny", b"x\r\ny\r\n"),
        (b"a\r\nb\r\n", "a", "x\ny", b"x\r\ny\r\nb\r\n"),
        (b"a\nb\n", "a\r\nb", "x\r\ny", b"x\ny\n"),
        (b"1\r\n2\r\n3\r\na\nb\r4", "a\nb", "x\ny", b"1\r\n2\r\n3\r\nx\ny\r4"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        ("é é a".encode() + b"\xff", "a", "ü", "é é ü".encode() + b"\xff"),
    ],
)
def test_an_edit_leaves_every_other_byte(before, old, new, after):
    files = holding(before)
    tools.edit_file(files, "f", old, new)
    assert files.read("/f") == after


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("s = '你好，世界'\n", "gbk"),  # noqa: RUF001
        ("# 中文\n", "gbk"),
        ("café = 1\n", "cp1252"),
        ("# Größe der Datei prüfen\n", "cp1252"),
        ("# ファイルを読み込む\n", "cp932"),
        ("# 파일을 읽습니다\n", "cp949"),
        ("# Привет, мир\n", "cp1251"),
    ],
)
def test_a_guessed_encoding_is_called_a_guess(text, encoding):
    files = holding(text.encode(encoding))
    assert tools.read_text(files, "f") == text
    assert tools.read_file(files, "f").endswith("is a guess.]")


def test_a_declared_encoding_is_believed_and_an_unclear_one_is_named():
    text = "# -*- coding: koi8-r -*-\nжил"
    assert tools.read_file(holding(text.encode("koi8-r")), "f").endswith("2\tжил")
    page = tools.read_file(holding("é é ".encode() + b"\xff"), "f")
    assert "é é \ufffd\n[The file's encoding is unclear" in page


def test_text_that_the_encoding_cannot_hold_is_never_mangled():
    files = holding("café\n".encode("cp1252"))
    with pytest.raises(FileError, match="cp1252, which cannot hold '茶'"):
        tools.edit_file(files, "f", "café", "茶")
    assert files.read("/f") == b"caf\xe9\n"
    assert "now UTF-8" in tools.write_file(files, "f", "茶")
    assert files.read("/f") == "茶".encode()


@untimed
@given(st.sampled_from([b"", b"\xff\xfe", b"\xef\xbb\xbf", b"coding: utf-16 "]), st.binary())
def test_whatever_is_read_as_text_encodes_to_the_same_bytes(start, rest):
    document = decode(start + rest)
    assert document is None or document.encode(document.text) == start + rest


def test_a_large_damaged_image_and_an_oversized_pattern_are_refused():
    with pytest.raises(FileError, match="Make a smaller copy"):
        tools.read_file(holding(b"\xff\xd8\xff" + bytes(4_000_000)), "f")
    with pytest.raises(FileError, match="alternatives"):
        tools.glob(holding(b""), "{a,b}" * 40)


def test_a_pattern_with_many_stars_does_not_hang():
    files = StateBackend().bind(Scope(files={"/" + "a/" * 40 + "a" * 200: b""}))
    assert tools.glob(files, "**/a/" * 20 + "*a" * 30 + "b").startswith("No file")


def test_state_reports_its_changes_and_leaves_the_old_files_alone():
    scope = Scope(files={"/a": b"1", "/b": b"2"})
    files = StateBackend().bind(scope)
    tools.edit_file(files, "a", "1", "one")
    tools.delete(files, "b")
    assert scope.changes == {"/a": b"one", "/b": None}
    assert scope.files == {"/a": b"1", "/b": b"2"}
    assert (scope.effect, scope.undo) == ("reversible", None)
