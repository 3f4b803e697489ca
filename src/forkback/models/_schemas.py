"""Making tools' names and schemas ones that providers accept.

A provider refuses the whole request for one tool that it dislikes. A reshaped schema may allow more
than the original, which is safe, because the tool still checks its own arguments.
"""

import re
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import cache
from itertools import chain
from typing import Any

from msgspec.structs import replace

from forkback.models._digest import digest
from forkback.models.protocol import ToolSchema
from forkback.models.repairs import Repairs
from forkback.trace.messages import AssistantMessage, ToolCall

Schema = dict[str, Any]

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")
_KEY = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_UNIONS = ("allOf", "anyOf", "oneOf")
_NOT_AT_THE_ROOT = (*_UNIONS, "$ref", "enum", "const", "not")
_MAPS_OF_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ONE_SCHEMA = ("items", "additionalProperties", "not", "contains", "if", "then", "else")
_KINDS = {
    "required": list,
    "enum": list,
    "description": str,
    "title": str,
    "pattern": str,
    **dict.fromkeys(_MAPS_OF_SCHEMAS, dict),
    **dict.fromkeys((*_UNIONS, "prefixItems"), list),
}


class Toolset:
    """The tools of a request as the model is shown them, and the way back from its calls."""

    def __init__(self, tools: Sequence[ToolSchema], repairs: Repairs) -> None:
        left_out = repairs.left_out
        self.offered = [tool for tool in tools if not (left_out and digest(tool) in left_out)]
        self.schemas = tuple(_reshaped(tool, repairs) for tool in self.offered)
        self.rewritten: str | None = None
        """What `Delivery.schemas` holds, once a request with these tools has been answered."""

    def restore(self, answer: AssistantMessage) -> AssistantMessage:
        """The answer, with the names that the tools and their arguments really have."""
        parts = (self._call(part) if isinstance(part, ToolCall) else part for part in answer.parts)
        return replace(answer, parts=tuple(parts))

    def _call(self, call: ToolCall) -> ToolCall:
        for tool, shown in zip(self.offered, self.schemas, strict=True):
            if shown.name == call.name:
                if isinstance(call.args, str) or all(map(_KEY.fullmatch, _keys(tool))):
                    return replace(call, name=tool.name)
                keys = {plain_key(key): key for key in _keys(tool)}
                args = {keys.get(key, key): value for key, value in call.args.items()}
                return ToolCall(call.id, tool.name, args)
        return call


def plain_name(name: str, repairs: Repairs) -> str:
    if "-" in name and not repairs.takes_hyphens:
        return _spelled_plainly(name).replace("-", "_")
    return name if _NAME.fullmatch(name) else _spelled_plainly(name)


def plain_key(key: str) -> str:
    """Claude limits the names of a tool's arguments, though not those further down."""
    return key if _KEY.fullmatch(key) else _spelled_plainly(key)


def _spelled_plainly(name: str) -> str:
    """The digest keeps apart names that differ only in what is replaced or cut."""
    plain = re.sub(r"^(?=[\d-])|[^A-Za-z0-9_-]", "_", name)
    return f"{plain[:57]}_{digest(name)[:6]}"


def _keys(tool: ToolSchema) -> list[str]:
    return list(_object(tool.parameters, tool.parameters)["properties"])


def _reshaped(tool: ToolSchema, repairs: Repairs) -> ToolSchema:
    root = _mended(_object(tool.parameters, tool.parameters), tool.parameters)
    if not repairs.takes_recursion:
        root = deepcopy(root)
        _cut_cycles(root)
    if repairs.limits_keys:
        root["properties"] = {plain_key(key): value for key, value in root["properties"].items()}
        if "required" in root:
            root["required"] = [*map(plain_key, root["required"])]
    description = tool.description if tool.description.strip() else tool.name
    return ToolSchema(plain_name(tool.name, repairs), description, root)


def _object(schema: Schema, root: Schema, followed: tuple[str, ...] = ()) -> Schema:
    """One plain object in place of a reference or a union, which no provider takes at the root."""
    properties = dict(_keyword(schema, "properties"))
    required = _keyword(schema, "required")
    groups = {union: _keyword(schema, union) for union in _UNIONS}
    if (ref := schema.get("$ref")) and ref not in followed:
        groups["allOf"], followed = [*groups["allOf"], _target(ref, root)], (*followed, ref)
    hints = []
    for union, members in groups.items():
        forms = [_object(each, root, followed) for each in members if isinstance(each, dict)]
        for key, value in (item for form in forms for item in form["properties"].items()):
            known = properties.setdefault(key, value)
            if known != value:
                properties[key] = {"allOf" if union == "allOf" else "anyOf": [known, value]}
        needs = [_keyword(form, "required") for form in forms]
        holds = any if union == "allOf" else all
        common = [key for need in needs for key in need if holds(key in each for each in needs)]
        required = [*required, *common]
        if union != "allOf" and any(need != needs[0] for need in needs):
            choices = " or ".join(f"({', '.join(map(str, need))})" for need in needs)
            hints.append(f"Give these arguments: {choices}.")
    plain = {key: value for key, value in schema.items() if key not in _NOT_AT_THE_ROOT}
    plain |= {"type": "object", "properties": properties}
    if any(groups.values()):
        plain.pop("additionalProperties", None)
    if required:
        plain["required"] = required
    if hints:
        plain["description"] = " ".join([_keyword(schema, "description"), *hints]).strip()
    return plain


def _mended(schema: Any, root: Schema) -> Any:
    """The schema in today's draft, without what is malformed in it."""
    if not isinstance(schema, dict):
        return schema if isinstance(schema, bool) else {}
    mended = {key: value for key, value in schema.items() if _is_sound(key, value, root)}
    if isinstance(mended.get("items"), list):  # Older drafts wrote a tuple this way.
        mended["items"] = {"anyOf": mended["items"]}
    for key, value in mended.items():
        if key in _MAPS_OF_SCHEMAS:
            mended[key] = {name: _mended(each, root) for name, each in value.items()}
        elif key in (*_UNIONS, "prefixItems"):
            mended[key] = [_mended(each, root) for each in value]
        elif key in _ONE_SCHEMA:
            mended[key] = _mended(value, root)
    if "array" in _listed(mended.get("type")):
        mended.setdefault("items", {})
    if "required" in mended and "properties" in mended:
        mended["required"] = [key for key in mended["properties"] if key in mended["required"]]
    return mended


def _cut_cycles(root: Schema) -> None:
    """Put words in the place of the references that would be inlined without end.

    Within a cycle, only those that lead further from the root stay. To cut just enough would leave
    a path through every order of the cycle's members, and each would be written out.
    """
    holders, depths = [root], {id(root): 0}
    links: dict[int, list[tuple[Schema, Schema]]] = {}
    for holder in holders:
        links[id(holder)] = [*_references(holder, root)]
        for _, target in links[id(holder)]:
            if id(target) not in depths:
                depths[id(target)] = depths[id(holder)] + 1
                holders.append(target)

    @cache
    def reach(start: int) -> set[int]:
        found, pending = {start}, [start]
        while pending:
            new = {id(target) for _, target in links[pending.pop()]} - found
            found |= new
            pending += new
        return found

    for holder in holders:
        for reference, target in links[id(holder)]:
            if depths[id(target)] <= depths[id(holder)] and id(holder) in reach(id(target)):
                _describe(reference, target)


def _references(schema: Any, root: Schema) -> Iterator[tuple[Schema, Schema]]:
    """Each reference in a schema, outside its definitions, with what it names."""
    if not isinstance(schema, dict):
        return
    if (target := _target(schema.get("$ref"), root)) is not None:
        yield schema, target
    maps = (_keyword(schema, each).values() for each in ("properties", "patternProperties"))
    lists = (_keyword(schema, each) for each in (*_UNIONS, "prefixItems"))
    for inner in chain(*maps, *lists, map(schema.get, _ONE_SCHEMA)):
        yield from _references(inner, root)


def _describe(reference: Schema, target: Schema) -> None:
    if name := reference.pop("$ref", "").rpartition("/")[2].replace("#", "the arguments"):
        hint = f"It has the form of {name}."
        reference["description"] = f"{_keyword(reference, 'description')} {hint}".strip()
        if target.get("type") == "object":
            reference["type"] = "object"


def _is_sound(keyword: str, value: Any, root: Schema) -> bool:
    match keyword:
        case "type":
            return bool(value) and all(each in _TYPES for each in _listed(value))
        case "$ref":
            return _target(value, root) is not None
        case "exclusiveMinimum" | "exclusiveMaximum":
            return not isinstance(value, bool)
        case "allOf" | "anyOf" | "oneOf" | "prefixItems" | "enum" if not value:
            return False
    return isinstance(value, _KINDS.get(keyword, object))


def _keyword(schema: Schema, keyword: str) -> Any:
    """A keyword's value, or an empty one if it is missing or malformed."""
    kind = _KINDS[keyword]
    return value if isinstance(value := schema.get(keyword), kind) else kind()


def _target(ref: object, root: Schema) -> Schema | None:
    """What a reference names within its own schema. No provider follows one to elsewhere."""
    if not isinstance(ref, str) or ref.partition("/")[0] != "#":
        return None
    found: Any = root
    for step in ref.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else None


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
