"""Forkback beside its peers, in one run. docs/reference/benchmarks.md explains the method."""
