"""A workspace for the commands that try Forkback out, which leaves nothing behind."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from forkback.repo.repo import Repo, core_of
from forkback.snapshot import files


@contextmanager
def throwaway_repo(texts: Mapping[str, str], driver: str | None = None) -> Iterator[Repo]:
    """`texts` gives the content of each file, by name."""
    with TemporaryDirectory(prefix="forkback-demo-") as directory, ExitStack() as stack:
        for name, text in texts.items():
            Path(directory, name).write_text(text)
        repo = Repo.open(directory, driver=driver)
        stack.callback(files.remove, core_of(repo).store.path)
        stack.enter_context(repo)
        stack.callback(repo.stop)
        yield repo
