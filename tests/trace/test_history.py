import random

import pytest

from forkback.errors import UsageError
from forkback.store.database import MEMORY, Database
from forkback.trace.events import ExecIntent, ExecOutcome, Started
from forkback.trace.history import History, check_branch_name


@pytest.fixture
def history():
    database = Database(MEMORY)
    yield History(database)
    database.close()


def step(history, branch, parent, *merged):
    intent = history.append(branch, ExecIntent(command=branch), (parent.id,), b"")
    parents = (intent.id, *(each.id for each in merged))
    return history.append(branch, ExecOutcome(command=branch), parents, b"")


@pytest.fixture
def root(history):
    return history.append("main", Started(), (), b"")


def test_revisions_count_steps_and_not_intents(history, root):
    first = step(history, "main", root)
    second = step(history, "main", first)
    assert history.resolve("main") == history.resolve("main~0") == second
    assert history.resolve("main~") == history.resolve(f"{second.id[:8]}~1") == first
    assert history.resolve("main~2") == history.resolve("main~1~1") == root
    with pytest.raises(UsageError, match=r"first step is main~2"):
        history.resolve("main~3")


@pytest.mark.parametrize("revision", ["", "nope", "main^", "main~x", "ffff" * 20, "a\0", "\udcff"])
def test_an_unknown_revision_names_what_would_do(history, root, revision):
    with pytest.raises(UsageError, match=r"Unknown revision.*Use a branch \(main\)"):
        history.resolve(revision)


@pytest.mark.parametrize("name", ["", "-x", "a b", "a~1", "../x", "a\n", "x" * 201])
def test_bad_branch_names(name):
    with pytest.raises(UsageError, match="not a valid branch name"):
        check_branch_name(name)


def test_the_common_ancestor_moves_up_with_each_merge(history, root):
    side = step(history, "side", root)
    main = step(history, "main", root)
    assert history.common_ancestor(main, side) == root
    merged = step(history, "main", main, side)
    assert history.common_ancestor(merged, step(history, "side", side)) == side
    assert history.common_ancestor(merged, history.append("new", Started(), (), b"")) is None


@pytest.mark.parametrize("seed", range(5))
def test_the_common_ancestor_is_the_newest_whatever_was_asked_before(history, root, seed):
    choose = random.Random(seed).choice
    commits = [root, history.append("new", Started(), (), b"")]
    ancestors = {commit: {commit} for commit in commits}
    for number in range(300):
        one, other = choose(commits[-8:]), choose(choose([commits, commits[-8:]]))
        shared = ancestors[one] & ancestors[other]
        newest = next((each for each in reversed(commits) if each in shared), None)
        assert history.common_ancestor(one, other) == newest
        assert history.descends(one.id, other.id) == (other in ancestors[one])
        parents = choose([(one,), (other,), (one, other)])
        event = ExecOutcome(command=str(number))
        commits.append(new := history.append("main", event, tuple(p.id for p in parents), b""))
        ancestors[new] = {new}.union(*(ancestors[parent] for parent in parents))


def test_merging_many_forks_of_one_commit_reads_the_same_for_each(history, root):
    forks = [step(history, f"fork{number}", root) for number in range(50)]
    heads, reads = {"main": root, "other": root}, []
    for fork in forks:
        history.commit.cache_clear()
        for name, head in heads.items():
            assert history.common_ancestor(head, fork) == root
            heads[name] = step(history, name, head, fork)
        reads.append(history.commit.cache_info().misses)
    assert reads[-1] == reads[2]


def test_what_is_abandoned_is_found_without_reading_older_history(history, root):
    shared = root
    for _ in range(100):
        shared = step(history, "main", shared)
    side, main = step(history, "side", shared), step(history, "main", shared)
    abandoned = [commit.id for commit in history.abandoned(main.id, side.id)]
    assert abandoned == [main.id, main.parents[0]]
    assert history.commit.cache_info().currsize <= 5
