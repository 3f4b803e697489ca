"""The standby: a process that keeps the command's libraries loaded, and forks for each command.

`caller` and `likeness` are all that the `forkback` command loads when a standby serves it. So they
import nothing slow, not even `typing` or `contextlib`.
"""
