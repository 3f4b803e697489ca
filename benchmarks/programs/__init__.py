"""Programs that the benchmarks start, the same for Forkback and for its peers."""
