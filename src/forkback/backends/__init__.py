"""Where the file tools read and write. These names are for writing a backend of your own."""

from forkback.backends.protocol import Backend, Files, Scope
from forkback.sandbox.files import Entry
from forkback.trace.events import Undo

__all__ = ["Backend", "Entry", "Files", "Scope", "Undo"]
