"""The runner, on a made-up task in CooperBench's format, with real Git, pytest and sandboxes."""

import json
import subprocess
import sys

import pytest

from benchmarks.cooperbench.__main__ import main as run
from benchmarks.cooperbench.scoring import merged, without_tests

INSTALL = f"""mkdir -p .venv/bin && cd .venv/bin
printf '#!/bin/sh\\nPYTEST_DISABLE_PLUGIN_AUTOLOAD=1 exec {sys.executable} "$@"' > python
chmod +x python"""
COMMIT = "git init -q && git add -A && git -c user.name=t -c user.email=t commit -qm base"


def change(path, old, new):
    return (
        f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-{old}\n+{new}\n"
    )


@pytest.fixture
def dataset(tmp_path):
    """Two features that each add a word to the same line."""
    origin, task = tmp_path / "origin", tmp_path / "data/pallets_click_task/task1"
    origin.mkdir()
    (origin / "words.py").write_text("WORDS = ''\n")
    (origin / "test_words.py").write_text("from words import WORDS\n")
    head = subprocess.check_output(f"{COMMIT} && git rev-parse HEAD", shell=True, cwd=origin)
    files = {
        "Dockerfile": f"\ufeffRUN git clone {origin} repo && \\\r\n git checkout {head.decode()}",
        "runner.sh": "# python -m pytest is run last\r\npython -m pytest test_words.py -v\r\n",
        "combined.patch": change("words.py", "WORDS = ''", "WORDS = 'ab'").rstrip(),
    }
    for number, word in enumerate("ab", 1):
        test = f"def test_it(): import words; assert {word!r} in words.WORDS"
        files |= {
            f"feature{number}/feature.md": f"Add {word}.",
            f"feature{number}/feature.patch": change("words.py", "WORDS = ''", f"WORDS = {word!r}"),
            f"feature{number}/tests.patch": change(
                "test_words.py", "from words import WORDS", test
            ),
        }
    for name, text in files.items():
        (task / name).parent.mkdir(parents=True, exist_ok=True)
        (task / name).write_text(text)
    return task.parents[1]


def rows(dataset, *options, status=0):
    out = dataset.parent / "out"
    assert run([str(dataset), "--out", str(out), "--install", INSTALL, *options]) == status
    return [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]


def test_reference_patches_in_each_setting(dataset, capsys):
    first = rows(dataset, "--reference")
    assert [(row["setting"], row["merge"], row["suites"]) for row in first] == [
        ("solo", "none", [True, True]),
        ("parallel", "union", [True, False]),
        ("supervised", "none", [True, True]),
    ]
    table = capsys.readouterr().out
    assert "| parallel | 0 | 1 |" in table and "no pass rate" in table and "%" not in table
    assert rows(dataset, "--reference") == first  # Nothing is attempted twice.
    assert capsys.readouterr().out == table


def test_a_model_cannot_read_the_answers_or_change_the_tests(dataset, capsys):
    script = dataset.parent / "script.json"
    command = f"git apply {dataset}/*/*/combined.patch; echo 'def test(): pass' > test_words.py"
    turns = [{"tool_calls": [{"name": "execute", "args": {"command": command}}]}, {"text": "ok"}]
    script.write_text(json.dumps(turns + [{"text": "ok"}] * 5))
    done = rows(dataset, "-m", f"script:{script}")
    assert [row["suites"] for row in done] == [[False, False]] * 3
    assert all("AssertionError" in row["output"] for row in done)
    assert "| solo | 0 (0.0%) |" in capsys.readouterr().out

    script.write_text("[]")
    errors = rows(dataset, "-m", f"script:{script}", "--max-steps", "5", status=1)[3:]
    assert ["ModelError" in row["error"] for row in errors] == [True] * 3
    assert "0 of 1 pairs scored" in capsys.readouterr().out


def test_a_large_patch_merges_cleanly(repo, main):
    main.exec(COMMIT)
    patches = []
    for name, command in {
        "a": "seq 40000 > long; touch src/test_x.py",
        "b": "rm README.md",
    }.items():
        (fork := repo.fork(main, name)).exec(command)
        patches.append(without_tests(repo.diff(main, fork).patch))
    merge, patch = merged(main, patches)
    assert (merge, patch) == ("clean", patches[1] + patches[0])
    assert b"+40000\n" in patch and b"test_x" not in patch


def test_a_folder_in_another_format_is_refused(dataset, capsys):
    assert run([str(dataset.parent), "--reference"]) == 2
    assert "has no tasks in" in capsys.readouterr().err
    (dataset / "pallets_click_task/task1/runner.sh").write_text("go test")
    assert run([str(dataset), "--reference"]) == 2
    assert "runner.sh has no pytest command" in capsys.readouterr().err
