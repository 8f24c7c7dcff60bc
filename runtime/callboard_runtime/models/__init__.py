"""Each architecture once, against a small set of operations, and the checkpoints that fill them."""
