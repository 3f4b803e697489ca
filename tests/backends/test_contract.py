"""What the file tools do on every backend. Few tests, as each starts a sandbox of its own."""

import codecs
import posixpath

import pytest

from forkback.backends import operations as tools
from forkback.backends.protocol import FileError, Files, MissingFileError
from forkback.trace.messages import Image

KINDS = ["state", "filesystem", "local-shell", "sqlite", "postgres", "composite", "sandbox"]
ODD_NAMES = [
    "x..y",
    "app/[...slug]/page.tsx",
    "-rf",
    'it\'s $(touch pwned) `id` "q" \\n *.txt',
    "100%_done",
    "line\nbreak",
    "naïve/文件.txt",
]


@pytest.fixture(params=KINDS)
def files(request, bound) -> Files:
    return bound(request.param)


def at(files: Files, name: str) -> str:
    return posixpath.join(files.cwd, name)


def names(files: Files, output: str) -> list[str]:
    return [line.removeprefix(at(files, "")) for line in output.split("\n")]


def test_write_read_edit_list_and_delete(files):
    assert tools.ls(files) == "The directory is empty."
    tools.write_file(files, "src/app.py", "old")
    tools.write_file(files, "src/app.py", "one\ntwo\n")
    tools.write_file(files, "empty", "")
    tools.edit_file(files, "src/../src/./app.py", "one", "1")
    tools.edit_file(files, at(files, "src/app.py"), "1\ntwo", "1\n2")
    assert tools.read_file(files, "src/app.py") == "     1\t1\n     2\t2"
    assert tools.read_file(files, "empty") == "The file is empty."
    assert names(files, tools.ls(files)) == ["empty (0 bytes)", "src/"]
    assert names(files, tools.ls(files, "src/")) == ["src/app.py (4 bytes)"]
    tools.delete(files, "empty")
    assert names(files, tools.ls(files)) == ["src/"]


def test_mistakes_are_named_and_change_nothing(files):
    tools.write_file(files, "dir/file", "a a")
    for tool in (tools.read_file, tools.delete, tools.ls):
        with pytest.raises(MissingFileError, match="nowhere: No such file"):
            tool(files, "nowhere")
    mistakes = [
        ("No such file", tools.edit_file, "nowhere", "a", "b"),
        ("No such file", tools.glob, "*", "nowhere"),
        ("No such file", tools.grep, "a", "nowhere"),
        ("Is a directory", tools.read_file, "dir"),
        ("Is a directory", tools.write_file, "dir", "x"),
        ("Is a directory", tools.delete, "dir"),
        ("Not a directory", tools.ls, "dir/file"),
        ("Not a directory", tools.write_file, "dir/file/a/b", "x"),
        ("occurs 2 times", tools.edit_file, "dir/file", "a", "b"),
        ("is not in", tools.edit_file, "dir/file", "c", "b"),
        ("is empty", tools.edit_file, "dir/file", "", "b"),
        ("no NUL", tools.write_file, "a\0b", "x"),
    ]
    for message, tool, *arguments in mistakes:
        with pytest.raises(FileError, match=message):
            tool(files, *arguments)
    assert files.walk(files.cwd) == [at(files, "dir/file")]
    assert "2 places" in tools.edit_file(files, "dir/file", "a", r"\1", replace_all=True)
    assert tools.read_text(files, "dir/file") == r"\1 \1"


def test_odd_names_are_ordinary(files):
    for name in ODD_NAMES:
        tools.write_file(files, name, f"<{name}>")
    assert sorted(files.walk(files.cwd)) == sorted(at(files, name) for name in ODD_NAMES)
    for name in ODD_NAMES:
        assert tools.read_text(files, name) == f"<{name}>"
        assert tools.glob(files, name) == at(files, name)
        assert tools.grep(files, "<" + name.split("\n")[0]) == at(files, name)
        tools.delete(files, name)
    assert files.walk(files.cwd) == []


def test_glob_and_grep(files):
    tree = {
        "top.py": "needle\n",
        "src/a.py": "hay\nneedle and needle\r\nneedle",
        "src/deep/b.ts": "a.c [x] needle",
        "src2/.hidden.py": "abc",
        ".git/config": "needle",
        "blob.bin": "\0\1\2needle",
    }
    for name, text in tree.items():
        tools.write_file(files, name, text)

    def found(tool, *arguments, **options):
        return names(files, tool(files, *arguments, **options))

    assert found(tools.glob, "*.py") == ["top.py"]
    assert found(tools.glob, "**/*.py") == ["src/a.py", "src2/.hidden.py", "top.py"]
    assert found(tools.glob, "**/[ab].{py,ts}", "src") == ["src/a.py", "src/deep/b.ts"]
    assert found(tools.glob, at(files, "src/*/?.ts")) == ["src/deep/b.ts"]
    assert tools.glob(files, "nowhere/*").startswith("No file matches")
    assert found(tools.grep, "needle") == ["src/a.py", "src/deep/b.ts", "top.py"]
    assert found(tools.grep, "needle", ".git") == [".git/config"]
    assert found(tools.grep, "needle", glob="*.py", output_mode="count") == [
        "src/a.py:2",
        "top.py:1",
    ]
    assert found(tools.grep, "needle", "src/a.py", output_mode="content") == [
        "src/a.py:2:needle and needle",
        "src/a.py:3:needle",
    ]
    assert found(tools.grep, "a.c") == found(tools.grep, "[x]") == ["src/deep/b.ts"]
    assert "literal text" in tools.grep(files, "need.*")


def test_files_keep_their_encoding_and_line_ends(files):
    text = "# 计算上面两个数的和\r\na\r\nb\r\nend\n"
    savings = {
        "utf-8": b"",
        "gbk": b"",
        "utf-16-le": codecs.BOM_UTF16_LE,
        "utf-16-be": b"",
        "utf-32-be": codecs.BOM_UTF32_BE,
        "utf8": codecs.BOM_UTF8,
    }
    for encoding, mark in savings.items():
        path = at(files, encoding)
        files.write(path, mark + text.encode(encoding))
        assert tools.read_text(files, path) == text.replace("\r\n", "\n")
        for pattern in ("上面两个", "# "):
            hit = tools.grep(files, pattern, path, output_mode="content")
            assert hit == f"{path}:1:# 计算上面两个数的和"
        tools.edit_file(files, path, "a\nb", "甲\n乙\nc")
        edited = text.replace("a\r\nb", "甲\r\n乙\r\nc")
        assert files.read(path) == mark + edited.encode(encoding)
        tools.write_file(files, path, "新的 text\n")
        assert files.read(path) == mark + "新的 text\r\n".encode(encoding)


def test_large_and_binary_content_is_exact(files):
    text = "x" + "€" * 700_000  # Some character lies across the edge of any buffer.
    tools.write_file(files, "wide", text)
    assert tools.read_text(files, "wide") == text
    png = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
    files.write(at(files, "picture"), png)
    assert tools.read_file(files, "picture") == Image("image/png", png)
    with pytest.raises(FileError, match="binary file"):
        tools.edit_file(files, "picture", "PNG", "GIF")


def test_a_search_skips_what_git_ignores_unless_asked(files):
    def names(result):
        return [line.removeprefix(at(files, "")) for line in result.splitlines()]

    files.write(at(files, ".gitignore"), b"\xef\xbb\xbfnode_modules/\r\n*.log\r\n")
    files.write(at(files, "src/.gitignore"), b"!kept.log\n")
    for name in ("node_modules/a/x.js", "src/app.js", "src/kept.log", "src/run.log"):
        files.write(at(files, name), f"needle in {name}".encode())

    assert names(tools.grep(files, "needle")) == ["src/app.js", "src/kept.log"]
    assert names(tools.grep(files, "needle", "src")) == ["src/app.js", "src/kept.log"]
    assert names(tools.glob(files, "**/*.js")) == ["src/app.js"]
    assert "include_ignored" in tools.grep(files, "run.log", glob="*.log")
    assert "include_ignored" in tools.glob(files, "**/x.js")

    assert len(names(tools.grep(files, "needle", include_ignored=True))) == 4
    assert len(names(tools.glob(files, "**/*.js", include_ignored=True))) == 2
    assert names(tools.grep(files, "needle", "node_modules/a")) == ["node_modules/a/x.js"]
    assert names(tools.grep(files, "needle", "src/run.log")) == ["src/run.log"]
    assert names(tools.glob(files, "node_modules/**/*.js")) == ["node_modules/a/x.js"]
    assert names(tools.glob(files, "src/run.log")) == ["src/run.log"]
