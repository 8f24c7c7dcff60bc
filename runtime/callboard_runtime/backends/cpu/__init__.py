"""The tuned CPU back end.

A model's forward pass is recorded once, as a tape of operations on fixed buffers. A pool of threads
replays it for each tick in compiled code, without the GIL. Every sum has one order, whatever the
batch, the chunk or the number of threads, so a row's result never depends on them.
"""
