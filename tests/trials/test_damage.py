"""A flipped bit, and a store that a later version wrote."""

import random
import re
import shutil
import sqlite3
from collections import Counter
from contextlib import closing, contextmanager
from pathlib import Path

from forkback import ForkbackError, Repo
from forkback.repo.repo import core_of
from forkback.sandbox.daemon.client import shut_down
from forkback.snapshot.files import remove
from forkback.store.compression import expand
from forkback.store.schema import FORMAT
from tests.support.files import state
from tests.trials.form import SEED, sized
from tests.trials.world import check_step, make_project, on_host, promised, step


def flip(path: Path, offset: int, chance) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        [byte] = file.read(1)
        file.seek(offset)
        file.write(bytes([byte ^ 1 << chance.randrange(8)]))


def flip_in_an_object(store: Path, chance) -> None:
    with closing(sqlite3.connect(store / "store.sqlite")) as database, database:
        place = chance.choice(("length(data) > 0", "length > 0"))
        columns = "id, data, pack, start, length, codec, size"
        rows = database.execute(f"SELECT {columns} FROM objects WHERE {place} ORDER BY rowid")
        key, data, pack, start, length, codec, size = chance.choice(rows.fetchall())
        packed = (store / "packs" / pack).read_bytes() if pack else b""
        data = packed[start : start + length] if pack else data
        flipped = bytearray(data)
        # A few bits of a compressed object are unused, and flipping one of those is no damage.
        while expand(codec, bytes(flipped), size) == expand(codec, data, size):
            flipped[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        if pack:
            (store / "packs" / pack).write_bytes(
                packed[:start] + flipped + packed[start + length :]
            )
        else:
            database.execute("UPDATE objects SET data = ? WHERE id = ?", (flipped, key))


def flip_in_the_database(store: Path, chance) -> None:
    content = (store / "store.sqlite").read_bytes()
    used = [offset for offset, byte in enumerate(content) if byte]
    flip(store / "store.sqlite", chance.choice(used), chance)


@contextmanager
def noting(failures, name=None):
    try:
        yield
    except ForkbackError as error:
        failures.append(name or str(error))


def outcomes(damage, rounds, tmp_path, changes=(0, 1, 2)):
    """For each damaged copy of a store: what fsck said, and the steps that were refused."""
    workspace, chance = make_project(tmp_path / "project"), random.Random(SEED)
    first, files = on_host(workspace), tmp_path / "files"
    with Repo.open(workspace) as repo:
        for number in changes:
            step(repo.branch(), number)
        steps, store = repo.log()[:3], Path(core_of(repo).store.path)
        repo.stop()
    shutil.copytree(workspace, files)
    shutil.copytree(store, tmp_path / "sound", ignore=shutil.ignore_patterns("cache", "keeper*"))
    for _ in range(rounds):
        for copy, original in ((store, tmp_path / "sound"), (workspace, files)):
            remove(str(copy))
            shutil.copytree(original, copy)
        damage(store, chance)
        said, refused = [], []
        with noting(said), Repo.open(workspace) as repo:
            with noting(said):
                said += repo.fsck().problems
            for commit in steps:
                with noting(refused, commit.short_id):
                    check_step(repo, commit)
            with noting(refused, "apply"):
                repo.apply("main")
        shut_down(str(store))
        assert on_host(workspace) in (first, promised(steps[0]))
        yield "\n".join(said), refused


def test_a_flipped_bit_in_an_object_is_named_and_never_served(tmp_path):
    tally = Counter()
    for said, refused in outcomes(flip_in_an_object, sized(2, 100), tmp_path):
        # A damaged chunk also costs the one or two blocks that it is part of.
        assert re.search(r"^[123] stored objects? cannot be read back", said, re.MULTILINE)
        assert all(each in said for each in refused if each != "apply"), (said, refused)
        tally["refused" if refused else "not needed"] += 1
    print(f"\nBits flipped in objects: {dict(tally)}")


def test_a_flipped_bit_anywhere_in_the_database_is_harmless_or_found(tmp_path):
    tally = Counter()
    small_steps = (0, 2, 4)  # Or nearly every flip would fall in the content of one large file.
    for said, refused in outcomes(flip_in_the_database, sized(2, 500), tmp_path, small_steps):
        assert said or not refused
        tally["found" if said else "harmless"] += 1
    print(f"\nBits flipped in the database: {dict(tally)}")


def test_a_store_of_a_later_format_is_refused_untouched(workspace, cli, forkback_home):
    with Repo.open(workspace) as repo:
        repo.branch()
    with closing(sqlite3.connect(core_of(repo).store.database.path)) as database:
        database.execute(f"PRAGMA user_version = {FORMAT + 1}")
    Path(core_of(repo).store.path, "reserve").unlink()  # A later format may do without any part.
    before = state(forkback_home)
    more = ["log", "fsck", "undo", "stop", "apply main", "fork main new", "sync", "doctor"]
    for command in ["exec -- true", "gc", *sized([], more)]:
        done = cli(*command.split(), status=125 if command.startswith("exec") else 1)
        assert "Upgrade Forkback" in done.stderr
    assert state(forkback_home) == before
