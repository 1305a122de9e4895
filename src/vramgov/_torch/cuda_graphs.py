"""The CUDA graphs of torch.compile. Its modules are slow to import, so they are only looked up."""

import sys

import torch

_TREES = "torch._inductor.cudagraph_trees"


def has_cuda_graphs() -> bool:
    """Whether this thread has a pool of graphs, whose outputs the next replay overwrites."""
    if (trees := sys.modules.get(_TREES)) is None:
        return False
    containers = getattr(trees.local, "tree_manager_containers", {})
    return any(container.tree_manager is not None for container in containers.values())


def free_cuda_graphs() -> None:
    """Compiled functions cannot outlive their graphs, so they are compiled again."""
    torch.compiler.reset()
    sys.modules[_TREES].reset_cudagraph_trees()  # `reset` misses those of a global setting
