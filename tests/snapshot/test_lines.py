import random

import pytest

from forkback.snapshot.lines import edits, merge, split


def rebuilt(old, new):
    result, done = [], 0
    for edit in edits(old, new):
        assert edit.start > done or not done
        result += old[done : edit.start] + new[edit.new_start : edit.new_stop]
        done = edit.stop
    return result + old[done:]


@pytest.mark.parametrize("variety", [2, 5, 50])
def test_edits_turn_any_text_into_any_other(variety):
    dice = random.Random(variety)
    for _ in range(1000):
        old, new = (
            [b"%d" % dice.randrange(variety) for _ in range(dice.randrange(25))] for _ in "ab"
        )
        assert rebuilt(old, new) == new


def test_edits_on_either_side_of_a_landmark_both_survive():
    dice = random.Random(0)

    def text():
        return b"".join(b"%d\n" % dice.randrange(4) for _ in range(dice.randrange(8)))

    for _ in range(500):
        top, bottom, new_top, new_bottom = text(), text(), text(), text()
        versions = [(top, bottom), (new_top, bottom), (top, new_bottom), (new_top, new_bottom)]
        base, ours, theirs, both = (b"x\ny\nz\n".join(version) for version in versions)
        assert merge(base, ours, theirs) == both


@pytest.mark.parametrize(
    ("base", "ours", "theirs", "merged"),
    [
        (b"a\nb\nc\n", b"A\nb\nc\n", b"a\nb\nC", b"A\nb\nC"),
        (b"a\r\nb\r\nc\r\n", b"A\r\nb\r\nc\r\n", b"a\r\nb\r\n", b"A\r\nb\r\n"),
        (b"a\nb\nc\n", b"A\nb\nC\n", b"a\nb\nC\n", b"A\nb\nC\n"),
        (b"a\nb\nc\n", b"a\nX\nc\n", b"a\nY\nc\n", None),
        (b"a\nb\nc\n", b"A\nb\nc\n", b"a\nB\nc\n", None),
        (b"a\n", b"a\nours\n", b"a\ntheirs\n", None),
        (b"a\nb\0\nc\n", b"A\nb\0\nc\n", b"a\nb\0\nC\n", None),
    ],
)
def test_merge(base, ours, theirs, merged):
    assert merge(base, ours, theirs) == merge(base, theirs, ours) == merged


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_text_with_a_byte_order_mark_merges_by_line(encoding):
    base, ours, theirs, both = (f"{a}\né\n{c}\n".encode(encoding) for c in "cC" for a in "aA")
    assert merge(base, ours, theirs) == both


def test_an_insertion_that_both_sides_made_appears_once():
    base = b"head\n1\n2\n\nend\n"
    theirs = b"head\n1\n2\n\nnew\n\nend\n"
    ours = theirs.replace(b"head", b"HEAD")
    assert merge(base, ours, theirs) == ours


@pytest.mark.parametrize("variety", [3, 10**9])
def test_long_texts_merge_even_if_no_line_is_unique(variety):
    dice = random.Random(1)
    base = [b"%d\n" % dice.randrange(variety) for _ in range(100_000)]
    ours, theirs, both = list(base), list(base), list(base)
    for line in range(0, len(base), 2000):
        ours[line] = both[line] = b"ours\n"
        theirs[line + 1000] = both[line + 1000] = b"theirs\n"
    assert split(merge(*map(b"".join, (base, ours, theirs)))) == both


def test_long_unrelated_texts_are_compared_coarsely_but_rightly():
    dice = random.Random(2)
    old, new = ([b"%d" % dice.randrange(3) for _ in range(5000)] for _ in "ab")
    assert rebuilt(old, new) == new
