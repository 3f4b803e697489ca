"""An overlap is reported just where the merge would fail."""

import pytest

from forkback import ConflictError
from forkback.meta.supervision.overlap import overlaps

CASES = [
    ("sed -i 2s/.*/a/ f", "sed -i 2s/.*/b/ f", ["f:2"]),
    ("sed -i 2s/.*/a/ f", "sed -i 3s/.*/b/ f", ["f:2-3"]),
    ("sed -i 2s/.*/a/ f", "sed -i 4s/.*/b/ f", []),
    ("sed -i 2s/.*/a/ f", "sed -i -e 2s/.*/a/ -e 8d f", []),
    ("sed -i '1i new' f; sed -i 7d f", "sed -i 6s/.*/b/ f", ["f:6"]),
    ("sed -i 7s/.*/a/ f", "printf x >> f", []),
    ("rm f", "sed -i 5d f", ["f:1-9"]),
    ("echo a > 'né w'", "echo b > 'né w'", ["né w:1"]),
    ("printf '\\0a' > image", "printf '\\0b' > image", ["image:1"]),
]


@pytest.mark.parametrize(("ours", "theirs", "places"), CASES)
def test_overlaps_agree_with_the_merge(repo, main, ours, theirs, places):
    main.exec('printf %s "$(seq 9)" > f')
    base, other = main.head, repo.fork(main, "other")
    main.exec(ours)
    other.exec(theirs)
    found = overlaps(repo.diff(base, main).patch, repo.diff(base, other).patch)
    assert list(map(str, found)) == places
    if places:
        with pytest.raises(ConflictError):
            repo.merge(other, main)
    else:
        repo.merge(other, main)
