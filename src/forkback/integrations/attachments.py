"""Images and PDFs that other programs send."""

import base64

from forkback.backends.operations import as_attachment
from forkback.backends.protocol import FileError
from forkback.trace.messages import Attachment


def decoded_attachment(encoded: str) -> Attachment | str:
    """The file, or words to stand in for one that a provider would refuse on every later turn."""
    try:
        file = as_attachment("It", base64.b64decode(encoded))
    except (ValueError, FileError) as error:
        return f"[An image is left out. {error}]"
    return file or "[An image is left out, as it is not PNG, JPEG, GIF or WebP.]"
