"""Skills, to the Agent Skills specification: listed in the prompt, and read on demand."""

import json
import posixpath
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from forkback.agent.middleware import Middleware
from forkback.agent.runtime import Runtime
from forkback.backends import operations
from forkback.backends.protocol import FileError, MissingFileError
from forkback.trace.messages import ToolCall

_FILES = ("SKILL.md", "skill.md")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_PLAIN_VALUE = re.compile(
    r"^([\w-]+):[ \t]+(?![|>][-+\d]*\s*$|[\"'].*[\"']\s*$)(\S.*(?:\n[ \t]+.*)*)", re.MULTILINE
)
_NAME = re.compile(r"[^\W_]+(-[^\W_]+)*")
_MAX_NAME = 64
_MAX_DESCRIPTION = 1024
_MAX_FRONT_MATTER = 20_000
_GUIDANCE = "When a task fits one of these skills, read its file first and follow it."


def is_skill_read(call: ToolCall) -> bool:
    path = call.args.get("file_path") if isinstance(call.args, dict) else None
    return call.name == "read_file" and posixpath.basename(str(path)) in _FILES


class Skill(NamedTuple):
    name: str
    description: str
    path: str


class Skills(Middleware):
    def __init__(self, sources: Sequence[str]) -> None:
        self._sources = sources

    def prompt(self, runtime: Runtime[Any]) -> str | None:
        lines = sorted(f"- {s.name} ({s.path}): {s.description}" for s in self.find(runtime))
        return "\n".join([_GUIDANCE, *lines]) if lines else None

    def find(self, runtime: Runtime[Any]) -> list[Skill]:
        """A later source's skill replaces an earlier one of the same name."""
        skills = {}
        for source in self._sources:
            for folder in _folders(runtime, source):
                if skill := _load(runtime, folder):
                    skills[skill.name] = skill
        return sorted(skills.values())


def _load(runtime: Runtime[Any], folder: str) -> Skill | None:
    for path in (posixpath.join(folder, name) for name in _FILES):
        try:
            return Skill(*_describe(path, runtime.read_text(path)), path)
        except MissingFileError:
            continue
        except (FileError, ValueError) as error:
            warnings.warn(f"The skill {path} was skipped: {error}", stacklevel=1)
            break
    return None


def _folders(runtime: Runtime[Any], source: str) -> Iterator[str]:
    """A source is a folder of skills, or one skill's folder."""
    try:
        for entry in operations.listing(runtime.files, source):
            if entry.is_dir:
                yield entry.path
            elif posixpath.basename(entry.path) in _FILES:
                yield posixpath.dirname(entry.path)
    except MissingFileError:
        return
    except FileError as error:
        warnings.warn(f"No skills were loaded from {source}: {error}", stacklevel=1)


def _describe(path: str, text: str) -> tuple[str, str]:
    fields = _front_matter(text)
    folder = posixpath.basename(posixpath.dirname(path))
    name, description = _line(fields.get("name")) or folder, _line(fields.get("description"))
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


def _front_matter(text: str) -> dict[str, Any]:
    import yaml

    # Text that was copied from a web page often has no-break spaces.
    found = _FRONT_MATTER.match(text[:_MAX_FRONT_MATTER].replace("\r", "\n").replace("\xa0", " "))
    if not found:
        raise ValueError("it does not begin with front matter between two `---` lines.")
    # People write `description: Use when: x`, which is not YAML until the value is quoted.
    quoted = _PLAIN_VALUE.sub(lambda m: f"{m[1]}: {json.dumps(m[2], ensure_ascii=False)}", found[1])
    cause = "it has no `key: value` lines"
    for attempt in (found[1], quoted.expandtabs(2)):  # YAML forbids tabs as indentation.
        try:
            fields = yaml.load(attempt, yaml.BaseLoader)  # It makes only strings, lists and dicts.
        except (yaml.YAMLError, RecursionError) as error:
            cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        else:
            if isinstance(fields, dict):
                return fields
    raise ValueError(f"its front matter is not valid YAML: {cause}.")


def _line(value: object) -> str:
    items = value if isinstance(value, list) else [value]
    return ", ".join(" ".join(item.split()) for item in items if isinstance(item, str))
