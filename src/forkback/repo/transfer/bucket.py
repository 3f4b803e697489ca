"""A remote in an S3-compatible store."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from forkback.errors import ForkbackError, UsageError
from forkback.repo.transfer.aws import store_options

try:
    from obstore import exceptions
    from obstore.store import S3Store
except ImportError:
    raise UsageError("An s3:// remote needs an extra: pip install 'forkback[s3]'") from None

_URL = re.compile(r"s3://([\w.-]+)(?:/+([^?#]*))?", re.IGNORECASE | re.ASCII)


class Bucket:
    def __init__(self, url: str) -> None:
        if not (parts := _URL.fullmatch(url)):
            raise UsageError("Write the remote as s3://BUCKET/PREFIX, with keys in AWS_ variables.")
        self.url = url
        options = store_options(url)
        is_plain = options.get("endpoint", "").startswith("http://")
        try:
            self._store = S3Store(
                parts[1],
                prefix=(parts[2] or "").strip("/") or None,
                client_options={"allow_http": is_plain, "timeout": "10m"},
                retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=30)},
                **options,
            )
        except (exceptions.BaseError, ValueError) as error:
            raise UsageError(f"Cannot use {url}: {_first_line(error)}") from None

    def read(self, key: str, start: int, length: int) -> bytes | None:
        with self._explained():
            try:
                found = self._store.get(key, options={"range": (start, start + length)})
            except (FileNotFoundError, exceptions.NotFoundError):
                return None
            return bytes(found.bytes())

    def write(self, key: str, data: bytes, *, replace: bool) -> bool:
        with self._explained():
            try:
                mode = "overwrite" if replace else "create"
                self._store.put(key, data, mode=mode, use_multipart=False)  # type: ignore[arg-type]
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                return False
            return True

    def sizes(self, folder: str) -> dict[str, int]:
        with self._explained():
            found = self._store.list(folder).collect()
        return {each["path"][len(folder) + 1 :]: each["size"] for each in found}

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (exceptions.BaseError, OSError) as error:
            raise ForkbackError(
                f"Cannot use {self.url}: {_first_line(error)}\nCheck that the bucket exists, and "
                "AWS_ENDPOINT_URL, AWS_REGION and the keys. Another try goes on from here."
            ) from None


def _first_line(error: Exception) -> str:
    return " ".join(str(error).partition("\n\n")[0].split())[:600]
