"""The back end for NVIDIA GPUs.

A model's forward pass is recorded once for each bucket of sizes, as a tape of kernel launches on
fixed buffers, and a tick replays it as a CUDA graph. Only `gpu_lane` and `driver` talk to CUDA. The
rest also runs on a CPU, under Triton's interpreter.
"""
