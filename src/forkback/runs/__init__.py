"""Agents at work in the background, behind an HTTP API. The server and async subagents share it."""
