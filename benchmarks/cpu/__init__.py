"""callboard beside its peers on a CPU. Run `python -m benchmarks.cpu --help` (Linux only)."""
