"""A remote in an S3-compatible store."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from forkback.errors import ForkbackError, UsageError

try:
    from obstore import exceptions
    from obstore.store import S3Store
except ImportError:
    raise UsageError("An s3:// remote needs an extra: pip install 'forkback[s3]'") from None

_URL = re.compile(r"s3://([\w.-]+)(?:/+([^?#]*))?", re.IGNORECASE | re.ASCII)
_CREDENTIALS = (
    *("AWS_ACCESS_KEY_ID", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_METADATA_ENDPOINT"),
    *("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
    "AWS_SKIP_SIGNATURE",
)
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


class Bucket:
    def __init__(self, url: str) -> None:
        if not (parts := _URL.fullmatch(url)):
            raise UsageError("Write the remote as s3://BUCKET/PREFIX, with keys in AWS_ variables.")
        if not any(map(os.environ.get, _CREDENTIALS)):
            # The library would spend minutes asking a cloud's metadata service.
            raise UsageError(f"Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY to reach {url}.")
        self.url = url
        endpoint = next(filter(None, map(os.environ.get, _ENDPOINTS)), "")
        try:
            self._store = S3Store(
                parts[1],
                prefix=(parts[2] or "").strip("/") or None,
                client_options={"allow_http": endpoint.startswith("http://"), "timeout": "10m"},
                retry_config={"max_retries": 5, "retry_timeout": timedelta(seconds=30)},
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
