"""Each feature through each interface, beside the peers: `python -m benchmarks.features --help`."""
