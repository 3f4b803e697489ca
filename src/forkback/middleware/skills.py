"""Skills, to the Agent Skills specification: listed in the prompt, and read on demand."""

import posixpath
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from forkback.agent.middleware import Middleware
from forkback.agent.runtime import Runtime
from forkback.backends import operations
from forkback.backends.protocol import FileError, Files, MissingFileError
from forkback.middleware.markdown import Page, read_page
from forkback.trace.messages import ToolCall

_FILES = ("SKILL.md", "skill.md")
_NAME = re.compile(r"[^\W_]+(-[^\W_]+)*")
_MAX_NAME = 64
_MAX_DESCRIPTION = 1024
_GUIDANCE = "When a task fits one of these skills, read its file first and follow it."


def is_skill_read(call: ToolCall) -> bool:
    path = call.args.get("file_path") if isinstance(call.args, dict) else None
    return call.name == "read_file" and posixpath.basename(str(path)) in _FILES


class Skill(NamedTuple):
    name: str
    description: str
    path: str
    page: Page


class Skills(Middleware):
    def __init__(self, sources: Sequence[str]) -> None:
        self._sources = sources

    def prompt(self, runtime: Runtime[Any]) -> str | None:
        lines = sorted(
            f"- {skill.name} ({skill.path}): {skill.description}"
            for skill in self.find(runtime.files)
            if not skill.page.flag("disable-model-invocation", False)
        )
        return "\n".join([_GUIDANCE, *lines]) if lines else None

    def find(self, files: Files) -> list[Skill]:
        """A later source's skill replaces an earlier one of the same name."""
        skills = {}
        for source in self._sources:
            for folder in _folders(files, source):
                if skill := _load(files, folder):
                    skills[skill.name] = skill
        return sorted(skills.values())


def _load(files: Files, folder: str) -> Skill | None:
    for path in (posixpath.join(folder, name) for name in _FILES):
        try:
            page = read_page(files, path)
            return Skill(*_describe(path, page), path, page)
        except MissingFileError:
            continue
        except (FileError, ValueError) as error:
            warnings.warn(f"The skill {path} was skipped: {error}", stacklevel=1)
            break
    return None


def _folders(files: Files, source: str) -> Iterator[str]:
    """A source is a folder of skills, or one skill's folder."""
    try:
        for entry in operations.listing(files, source):
            if entry.is_dir:
                yield entry.path
            elif posixpath.basename(entry.path) in _FILES:
                yield posixpath.dirname(entry.path)
    except MissingFileError:
        return
    except FileError as error:
        warnings.warn(f"No skills were loaded from {source}: {error}", stacklevel=1)


def _describe(path: str, page: Page) -> tuple[str, str]:
    if not page.fields:
        raise ValueError(page.fault or "it does not begin with front matter between two `---`.")
    folder = posixpath.basename(posixpath.dirname(path))
    name, description = page.line("name") or folder, page.line("description")
    if not description:
        raise ValueError("its front matter has no description.")
    if name != folder or name != name.lower() or len(name) > _MAX_NAME or not _NAME.fullmatch(name):
        warnings.warn(
            f"The skill {path} was loaded, but its name should be that of its folder, in up to "
            f"{_MAX_NAME} lowercase letters, digits and single hyphens.",
            stacklevel=1,
        )
    if len(description) > _MAX_DESCRIPTION:
        warnings.warn(f"The description in {path} was cut to {_MAX_DESCRIPTION}.", stacklevel=1)
    return name[:_MAX_NAME], description[:_MAX_DESCRIPTION]
