"""Imitates the memory pool of CUDA graphs on the CPU."""

from types import SimpleNamespace

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import cudagraph_trees

# It stands for torch's own state, which a snapshot neither keeps alive nor restores.
__name__ = "torch._inductor.imitated_pool"


class Pool:
    def __init__(self):
        self.containers, self.buffers, self.replays, self.launches = {}, {}, 0, 0
        self.extra_bytes = 0  # that a recording takes and keeps

    def reset(self):
        self.containers.clear()
        self.overwrite()
        self.buffers.clear()

    def overwrite(self):
        for buffer in self.buffers.values():
            buffer.data.fill_(float("nan") if buffer.is_floating_point() else 0)

    def record(self, model, inputs, _, is_backward, **__):
        def replay(inputs):
            self.containers[0] = SimpleNamespace(tree_manager=self)
            if "workspace" not in self.buffers:
                self.buffers["workspace"] = torch.empty(self.extra_bytes, dtype=torch.uint8)
            self.replays += 1
            if not is_backward:
                self.overwrite()
            return [place(*pair) for pair in enumerate(model(inputs))]

        def place(index, output):
            if not isinstance(output, torch.Tensor):
                return output
            buffer = self.buffers.setdefault((replay, index), torch.empty_like(output))
            return buffer.data.copy_(output)  # a tensor of its own, which autograd may steal

        return replay, replay(inputs)

    def compile(self, function):
        def compiler(is_backward):
            def compile_graph(graph, inputs):
                def launch(inputs):
                    self.launches += 1
                    return make_boxed_func(graph)(inputs)

                run = cudagraph_trees.cudagraphify_impl(
                    launch, inputs, (), is_backward=is_backward, is_inference=False, device_index=0
                )
                run._boxed_call = True
                return run

            return compile_graph

        backend = aot_autograd(fw_compiler=compiler(False), bw_compiler=compiler(True))
        return torch.compile(function, backend=backend, dynamic=False)
