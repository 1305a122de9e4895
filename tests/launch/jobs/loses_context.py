"""Loses its CUDA context in its first life. Each life pauses until it is given a line."""

import os

if os.environ["VRAMGOV_RESTARTS"] == "1":
    print(flush=True)
    input()
import torch  # after the pause, so that the second life has no context yet

block = torch.empty(1900 << 20, dtype=torch.uint8, device="cuda")
if os.environ["VRAMGOV_RESTARTS"] == "0":
    print(flush=True)
    input()
    raise RuntimeError("CUDA error: unspecified launch failure")
