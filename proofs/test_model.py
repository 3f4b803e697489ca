"""What ties the proofs to the product. `make proofs` builds the Lean project and runs this."""

import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from forkback.agent import state
from forkback.repo import gc
from forkback.snapshot.merge import Merge
from forkback.trace.history import History
from forkback.trace.operations import Operations
from proofs.comparison import WEIGHTS, Disagreement, Model, compare

HERE = Path(__file__).parent
SEEDS = range(200 if os.environ.get("FORKBACK_LONG_TRIALS") == "1" else 8)
LENGTH = 60


@pytest.fixture(scope="module")
def model():
    command = ["lake", "env", "lean", "--run", "Main.lean"]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, cwd=HERE, stdin=pipe, stdout=pipe, text=True) as process:
        yield Model(process)


def compare_all(model, folder) -> Counter:
    return sum((compare(model, folder / f"seed-{seed}", seed, LENGTH) for seed in SEEDS), Counter())


@pytest.mark.timeout(15 * len(SEEDS))
def test_the_repo_does_what_the_model_does(model, tmp_path):
    tally = compare_all(model, tmp_path)

    assert all(tally[kind, "done"] for kind in WEIGHTS), tally
    assert all(tally[kind, "refused"] for kind in WEIGHTS.keys() - {"gc"}), tally
    assert tally["merge", "conflict"], tally


def gc_ignores_the_log_of_operations(mark, repo, operations):
    return mark(repo, [])


def walks_miss_merged_parents(walk, history, heads, first_parents=False):
    return walk(history, heads, first_parents=True)


def merge_ignores_deletions(entry, merge, path, base, ours, theirs):
    return entry(merge, path, base, ours, theirs or base)


def redo_outlives_a_new_operation(find, operations, wanted):
    return find(operations, wanted) or (
        find(operations, "superseded") if wanted != "done" else None
    )


def fold_drops_news(news, event):
    return []


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        pytest.param(owner, name, fault, id=fault.__name__)
        for owner, name, fault in [
            (gc, "_mark", gc_ignores_the_log_of_operations),
            (History, "_walk", walks_miss_merged_parents),
            (Merge, "_entry", merge_ignores_deletions),
            (Operations, "next", redo_outlives_a_new_operation),
            (state, "_news", fold_drops_news),
        ]
    ],
)
def test_a_fault_planted_in_the_product_is_caught(model, tmp_path, monkeypatch, owner, name, fault):
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **options: fault(sound, *args, **options))

    with pytest.raises(Disagreement):
        compare_all(model, tmp_path)


@pytest.mark.parametrize(
    ("cheat", "axiom"),
    [("theorem cheat : False := sorry", "sorryAx"), ("axiom cheat : False", "cheat")],
    ids=["sorry", "axiom"],
)
def test_the_audit_refuses_what_is_not_proved(cheat, axiom):
    audit = (HERE / "Forkback/Audit.lean").read_text()
    source = audit.replace("open Lean in", f"{cheat}\nopen Lean in")

    done = subprocess.run(
        ["lake", "env", "lean", "--stdin"], cwd=HERE, input=source, text=True, capture_output=True
    )

    assert done.returncode == 1
    assert f"cheat rests on the axiom {axiom}" in done.stdout
