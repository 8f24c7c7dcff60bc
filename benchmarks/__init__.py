"""Benchmarks. The modules at this level are shared by the benchmarks of every device."""
