"""The GPU tests and benchmarks, in one command that needs no network."""
