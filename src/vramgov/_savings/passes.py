"""Takes the calls of a model and of its blocks, and groups them into iterations."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from .. import _torch
from .._batch.tree import map_tensors, tensors_in
from .._core import DoesNotFit
from .._memory.oom import is_out_of_memory
from .copies import WeightCopies
from .heads.head import Product
from .heads.products import Products
from .inference import Inference
from .iteration import Iteration
from .peak_meter import PeakMeter
from .tiles.tiler import Tiler
from .weights import Weights


class Owner(Protocol):
    """Drives the savings in the user's own loop."""

    @property
    def yields_to_governor(self) -> bool: ...
    @property
    def awaits_backward(self) -> bool: ...
    def before_iteration(self, inputs: list[Tensor]) -> None: ...
    def after_backward(self) -> None: ...
    def forget_iteration(self) -> None: ...
    def before_inference(self, inputs: list[Tensor]) -> None: ...
    def after_inference(self) -> None: ...
    def on_failure(
        self, error: BaseException, block: nn.Module | None, in_backward: bool
    ) -> None: ...
    def close(self) -> None: ...


class Passes:
    """`begin_iteration` gets the inputs, and gives nothing if there is nothing to save."""

    def __init__(
        self,
        blocks: set[nn.Module],
        tiler: Tiler,
        products: Products,
        inference: Inference,
        weights: Weights,
        copies: WeightCopies,
        begin_iteration: Callable[[list[Tensor]], Iteration | None],
    ) -> None:
        self.blocks, self.tiler, self.products = blocks, tiler, products
        self.owner: Owner | None = None
        self.peak_meter: PeakMeter | None = None  # of the last iteration, if it was profiled
        self._weights, self._inference = weights, inference
        self._is_inferring = self._has_earlier_pass = self._has_iteration = False
        #: Whether its last pass with gradients enabled, and none asked for, made no graph.
        self.is_frozen = False
        self.entries: set[nn.Module] = set()  # the modules that the program itself has called
        self._copies = copies
        self._mover = copies.mover
        self._begin_iteration = begin_iteration
        self._iteration: Callable[[], Iteration | None] = lambda: None
        self._unfinished: weakref.WeakSet[Iteration] = weakref.WeakSet()
        self._running: Iteration | None = None
        self._in_block = False
        self._last_block: nn.Module | None = None
        self.takes_host_inputs = False

    @property
    def is_in_pass(self) -> bool:
        return self._copies.users > 0

    @property
    def has_dropped_graph(self) -> bool:
        """The last forward pass with gradients can have no backward pass any more."""
        iteration = self._iteration()
        return self._has_iteration and (iteration is None or not iteration.goes_on)

    def after_backward(self, error: BaseException | None) -> None:
        iteration, owner = self._iteration(), self.owner
        if error is None:
            self._weights.reunite_gradients()
            if owner:
                owner.after_backward()
            return
        if is_out_of_memory(error, refused=True):
            _torch.release_last_backward(self._mover.device)
        block = iteration.reached if iteration else None
        if not self._running:  # or it is a backward pass within this model's forward pass
            self._in_block = False
            self._copies.reset()
        if block is not None or not isinstance(error, Exception):
            self._after_failure(error)
        # A plan that saves nothing has no iterations.
        if owner and (iteration or owner.awaits_backward):
            owner.on_failure(error, block, in_backward=True)

    def discard_iteration(self) -> None:
        for iteration in [*self._unfinished]:
            iteration.discard()
        self._unfinished.clear()
        self._copies.offload_queue.clear()
        self.abandon_iteration()

    def _after_failure(self, error: BaseException) -> None:
        """After an error of its own, a program may go on with the graph that it has so far."""
        self._mover.synchronize()
        is_short = isinstance(error, DoesNotFit) or is_out_of_memory(error, refused=True)
        if (iteration := self._iteration()) and (is_short or not isinstance(error, Exception)):
            iteration.discard()
        self.abandon_iteration()

    def abandon_iteration(self) -> None:
        self._iteration, self._has_iteration = lambda: None, False
        self._copies.profiler = self._mover.time_copies = None
        if store := self._copies.store():
            store.close()
        self._copies.store = lambda: None
        for group in self._weights.groups if self.peak_meter else ():
            group.is_parked = False
        if self.peak_meter:
            self.peak_meter.close()
        self._copies.routes.clear()
        self._mover.backlog.clear()
        self._copies.expect([])

    def call(self, module: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tiler = self.tiler
        if _torch.is_abstract_run() or tiler.is_in_small_tile:
            return forward(*args, **kwargs)
        if module in tiler.parts:
            return tiler.call_part(module, forward, args, kwargs)
        if not self._copies.users:
            return self._outermost(module, forward, args, kwargs)
        if self._in_block:
            return forward(*args, **kwargs)
        chooser = self._inference if self._is_inferring else tiler
        with self.products.watching(module, module in self.blocks, self._on_product):
            if module not in self.blocks:
                if (in_tiles := chooser.for_stack(module, forward, args, kwargs)) is None:
                    return forward(*args, **kwargs)
                forward = in_tiles
            else:
                forward = chooser.for_block(module, forward, args, kwargs)
            return self._call_block(module, forward, args, kwargs)

    def _on_product(self, product: Product, plainly: Callable[[], Tensor]) -> Any:
        """One that lies between blocks counts as a block of its own."""
        running, products, block = self._running, self.products, self._last_block
        if self._in_block and block is not products.block and block not in products.layers:
            logits = None
        elif not product.needs_gradient:
            self._inference.loss_bytes = product.loss_bytes
            logits = products.without_gradient(product)
        elif running is None or block is None:
            logits = None
        elif self._in_block:
            logits = running.lazy_logits(product)
        else:
            return self._call_block(
                products.block, partial(self._on_product, product, plainly), (), {}
            )
        return plainly() if logits is None else logits

    def _call_block(
        self, module: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        self._copies.drop()
        self._in_block, self._last_block = True, module
        try:
            if _torch.in_backward():
                if iteration := self._iteration():
                    return iteration.call_block_again(module, forward, args, kwargs)
                return forward(*args, **kwargs)
            is_trained = torch.is_grad_enabled() or _torch.in_autograd_function()
            if self._running is None or not is_trained:
                return forward(*args, **kwargs)
            return self._running.call_block(module, forward, args, kwargs)
        finally:
            self._in_block = False

    def _outermost(self, module: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if _torch.in_backward():  # the model checkpoints itself
            with self._copies.in_use():
                return self.call(module, forward, args, kwargs)
        thread_state = _torch.ThreadState()
        may_train = torch.is_grad_enabled() and not _torch.is_transformed()
        is_asked = may_train and self.asks_for_gradients(args, kwargs)
        trains = is_asked or (may_train and not self.is_frozen)
        self.entries.add(module)
        self._weights.repair()
        args, kwargs = self._on_device(args, kwargs)
        try:
            self._running = self._iteration_for(args, kwargs) if trains else None
            if not (trains or _torch.is_transformed() or _torch.in_autograd_function()):
                self._begin_inference(args, kwargs)
            self._copies.begin_forward()
            with self._copies.in_use(), self._running.forward() if self._running else nullcontext():
                outputs = self.call(module, forward, args, kwargs)
            # It may use its parts' weights without calling them.
            if self._running and self._last_block is None:
                self.blocks.add(module)
            if may_train and not is_asked and self.owner:
                self._note_graph(outputs, trains)
            self._end_forward()
        except BaseException as error:
            thread_state.restore(error)
            if trains:
                self._after_failure(error)
            self._copies.reset()
            self._end_forward()
            if trains and self.owner:
                self.owner.on_failure(error, self._last_block, in_backward=False)
            raise
        return outputs

    def asks_for_gradients(self, args: Any, kwargs: dict[str, Any]) -> bool:
        return any(weight.requires_grad for weight in self._weights.parameters) or any(
            tensor.requires_grad for tensor in tensors_in((args, kwargs), into_objects=True)
        )

    def _note_graph(self, outputs: Any, was_trained: bool) -> None:
        """A frozen model may still reach trained tensors, as through hooks."""
        self.is_frozen = not any(it.requires_grad for it in tensors_in(outputs, into_objects=True))
        if self.is_frozen and was_trained and self.owner and not self._has_earlier_pass:
            self.abandon_iteration()
            self.owner.forget_iteration()

    def _begin_inference(self, args: Any, kwargs: dict[str, Any]) -> None:
        inputs = tensors_in((args, kwargs))
        if self.owner:
            self.owner.before_inference(inputs)
        if self._inference.room:
            self._inference.begin(inputs)
            self._is_inferring = True

    def _end_forward(self) -> None:
        was_inferring, self._is_inferring = self._is_inferring, False
        self._running, self._in_block = None, False
        self._copies.expect([])
        self._mover.finish_fetching()
        if was_inferring and self.owner:
            self.owner.after_inference()

    def _on_device(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """A model whose first weights go to the host says that it is there, so inputs may be."""
        first = self._weights.first
        self.takes_host_inputs |= first is not None and self._weights.group_of[first].is_movable
        if not (self._mover.on_gpu and self.takes_host_inputs):
            return args, kwargs
        is_placed = any(
            torch.is_tensor(value) and value.is_cuda for value in (*args, *kwargs.values())
        )

        def moved(tensor: Tensor) -> Tensor:
            """The lengths of packed sequences belong on the host."""
            is_meant = is_placed and tensor.ndim < 2 and not tensor.is_floating_point()
            return tensor.to(self._mover.device) if tensor.is_cpu and not is_meant else tensor

        return map_tensors(Tensor, moved, (args, kwargs))

    def _iteration_for(self, args: Any, kwargs: dict[str, Any]) -> Iteration | None:
        running = self._iteration()
        self._has_earlier_pass = running is not None and running.goes_on
        if not self._has_earlier_pass:
            self.abandon_iteration()
            if running := self._begin_iteration(tensors_in((args, kwargs))):
                self._iteration = weakref.ref(running)
                self._unfinished.add(running)
                self._has_iteration = True
        return running
