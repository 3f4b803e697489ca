"""The `fetch_page` tool. It runs curl in the sandbox, so the branch's network policy binds it."""

import re
import shlex
from email.message import Message
from typing import Any

from forkback.agent.runtime import ToolRuntime
from forkback.agent.tools import ToolError, built_in
from forkback.backends import operations
from forkback.backends.text import decode
from forkback.sandbox.protocol import Job
from forkback.threads import in_thread
from forkback.trace.messages import Image

_MAX_BYTES = 5_000_000
_SECONDS = 30
_NOT_FOUND, _TOO_LARGE = 127, 63
_CURL = (
    *("curl", "--disable", "--silent", "--show-error", "--globoff", "--compressed", "--location"),
    *("--proto", "=http,https", "--max-time", str(_SECONDS), "--max-filesize", str(_MAX_BYTES)),
    *("--write-out", r"\n%{http_code} %{url_effective} %{content_type}"),
)
_NOT_CONTENT = ["script", "style", "noscript", "template", "svg"]


@built_in("writes", needs="sandbox")
async def fetch_page(runtime: ToolRuntime[Any], url: str) -> str | Image:
    """Get an http or https URL, also of a server that you started. HTML comes as Markdown."""
    if not re.match(r"https?://", url, re.IGNORECASE):
        raise ToolError("The URL must begin with http:// or https://.")
    writer = runtime.run.conversation.owner.writer
    job = Job(shlex.join([*_CURL, url]), output_limit=_MAX_BYTES + len(url) + 10_000)
    done = await in_thread(writer.run, job, on_cancel=writer.require_sandbox().interrupt)
    if done.exit_code == _NOT_FOUND:
        raise ToolError("This tool needs curl, which is not installed in the sandbox.")
    if done.exit_code == _TOO_LARGE or done.cut:
        raise ToolError(f"It is over {_MAX_BYTES:,} bytes. Download it to a file with a command.")
    if done.exit_code:
        causes = re.findall(r"curl: \(\d+\) (.*)", done.text[-2000:]) or ["curl was ended"]
        raise ToolError(f"It could not be fetched: {causes[-1]}")
    body, _, facts = done.output.rpartition(b"\n")
    status, address, content_type = facts.decode(errors="replace").split(" ", 2)
    if image := await in_thread(operations.as_image, address, body):
        return image
    text = f"[{status} {address}]\n{await in_thread(_as_text, body, content_type)}"
    if int(status) >= 400:
        raise ToolError(text[:2000])
    return text


def _as_text(body: bytes, content_type: str) -> str:
    header = Message()
    header["Content-Type"] = content_type
    if "html" in header.get_content_subtype():
        return _as_markdown(body, header.get_content_charset())
    if header.get_content_subtype() == "pdf" or not (document := decode(body)):
        raise ToolError(f"It is {content_type or 'binary'}, not text. Download it with a command.")
    return document.plain


def _as_markdown(html: bytes, charset: str | None) -> str:
    from bs4 import BeautifulSoup
    from markdownify import ATX, MarkdownConverter

    page = BeautifulSoup(html, "html.parser", from_encoding=charset)
    for element in [*page(_NOT_CONTENT), *page.select('img[src^="data:"]')]:
        element.decompose()
    converter = MarkdownConverter(heading_style=ATX, escape_underscores=False)
    try:
        return converter.convert_soup(page).strip()
    except RecursionError:  # Tags that are never closed nest without end.
        return page.get_text("\n", strip=True)
