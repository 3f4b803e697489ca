"""Choosing and setting up the agent for the commands that run one."""
