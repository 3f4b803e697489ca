"""Agents at work in the background. The server and async subagents share this run service."""
