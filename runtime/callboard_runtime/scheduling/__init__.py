"""Decides what each tick computes. Integers only: no tensors, no clock, no I/O."""
