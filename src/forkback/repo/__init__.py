"""Repo and Branch: the operations on a trace."""
