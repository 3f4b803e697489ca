"""One of thirty commands spoils a file, and bisect finds it in a few forks."""

import tempfile

from forkback import Repo
from forkback.meta import bisect

with tempfile.TemporaryDirectory() as project, Repo.open(project) as repo:
    main = repo.branch("main")
    for number in range(1, 31):
        main.exec(f"echo {'oops' if number == 19 else number} >> numbers.txt")
    found = bisect(main, "! grep -s '[^0-9]' numbers.txt")
    print(f"{found.bad.event.summary()} broke it, as {len(found.probes)} forks showed.")
