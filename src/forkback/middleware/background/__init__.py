"""Async subagents: tasks that go on in the background, while the conversation does too."""
