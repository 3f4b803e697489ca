"""CooperBench's pairs of features, done solo, in parallel and supervised."""
