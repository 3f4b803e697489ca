"""Test an agent with no key and no network."""

from forkback.models.scripted import ScriptedModel

__all__ = ["ScriptedModel"]
