"""What ties the proofs to the product. `make proofs` builds the Lean project and runs this."""

import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest
from msgspec.structs import replace

from forkback.agent import state
from forkback.repo import gc
from forkback.snapshot import merge
from forkback.snapshot.merge import Merge
from forkback.snapshot.walk import Walk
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


def gc_ignores_the_log_of_operations(roots, core, operations):
    return roots(core, [])


def gc_misses_merged_parents(named_in, walk, commit):
    return named_in(walk, replace(commit, parents=commit.parents[:1]))


def merge_ignores_deletions(entry, merge, path, base, ours, theirs):
    return entry(merge, path, base, ours, theirs or base)


def merge_ignores_links_and_attributes(merge_metadata, editor, base, ours, theirs, merged):
    return merged, []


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
            (gc, "stored_roots", gc_ignores_the_log_of_operations),
            (Walk, "_in_commit", gc_misses_merged_parents),
            (Merge, "_entry", merge_ignores_deletions),
            (merge, "merge_metadata", merge_ignores_links_and_attributes),
            (Operations, "next", redo_outlives_a_new_operation),
            (state, "news_of", fold_drops_news),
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
