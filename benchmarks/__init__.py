"""Benchmarks. A module at this level is a command, or is shared by several."""
