"""Runs another program's agent in a branch, with its prompts and tool calls as steps."""
