"""The mounts that make up a sandbox's root. The daemon plans them, and init makes them in order."""

from typing import Any, Literal, NamedTuple, get_args

Beneath = Literal["host", "outline", "nothing"]
"""What lies under a branch's layers: the host's directory, a copy of its top level, or nothing."""


class Overlay(NamedTuple):
    """A directory whose writes are captured. The last two paths are relative to the directory."""

    path: str
    beneath: Beneath
    layers: list[str]
    upper: str
    whiteouts: list[str]
    stores: str


class ImageRoot(NamedTuple):
    """The root, as an overlay with an image's layers beneath the branch's."""

    path: str
    image: list[str]
    layers: list[str]
    upper: str
    workdir: str


class ReadOnly(NamedTuple):
    """The host's own directory or file, with all that is mounted below it."""

    path: str


class Empty(NamedTuple):
    """A read-only directory that hides the host's, and holds only the mount points named."""

    path: str
    mount_points: tuple[str, ...] = ()
    keeps_links: bool = False


class Devices(NamedTuple):
    path: str
    mount_points: tuple[str, ...]


class Proc(NamedTuple):
    path: str


Mount = Overlay | ImageRoot | ReadOnly | Empty | Devices | Proc
Packed = list[tuple[str, tuple[Any, ...]]]
"""A plan as plain tuples, which are all that the link to init can carry."""


def pack(plan: list[Mount]) -> Packed:
    return [(type(mount).__name__, tuple(mount)) for mount in plan]


def unpack(packed: Packed) -> list[Mount]:
    kinds = {kind.__name__: kind for kind in get_args(Mount)}
    return [kinds[name](*fields) for name, fields in packed]
