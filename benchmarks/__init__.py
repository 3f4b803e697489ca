"""Forkback beside its peers, in one run. docs/benchmarks.md explains the method."""
