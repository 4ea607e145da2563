"""Has gradients reduced before PyTorch's clipping or GradScaler acts on them.

As a rule backward() has done that. It has not after a short group of passes, if another rank has
more passes to make, or if the program has assigned `.grad` itself. Ranks would then clip, or skip
steps, each in its own way. PyTorch offers no hook here, so those functions are wrapped. They do as
before for all other parameters.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from adaptrain._runtime import is_initialized
from adaptrain.torch._deferrer import Deferrer
from adaptrain.torch._gradient import Gradient
from adaptrain.torch._parameters import parameters_of
from adaptrain.torch._reducer import Reducer
from adaptrain.torch._replica import Replica
from adaptrain.torch._roster import Entry, scalers
from adaptrain.torch._uncompiled import run_while_tracing, uncompiled
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn.utils import clip_grad_norm_, clip_grad_value_


@uncompiled
def _announce(
    parameters: list[Tensor], scaler: GradScaler | None, clip: Callable[..., Any] | None = None
) -> None:
    # In the middle of a pass, a hook is at work on one gradient.
    if torch._C._current_autograd_node() is not None or not is_initialized():
        return
    gradients = list(filter(None, map(Gradient.find, parameters)))
    if scaler is not None and gradients:
        scalers.add(scaler)
    watchers = {gradient.watcher for gradient in gradients}
    if sleepers := [watcher for watcher in watchers if isinstance(watcher, Entry)]:
        for entry in sleepers:
            entry.wake()
        watchers = {gradient.watcher for gradient in gradients}
    replicas = [watcher for watcher in watchers if isinstance(watcher, Replica)]
    for replica in sorted(replicas, key=Replica.sort_key):
        if scaler is not None:
            replica.scaler = weakref.ref(scaler)
        replica.before_use(by_scaler=scaler is not None)
        if clip is not None and isinstance(replica, Deferrer):
            replica.repeat_in_flush(clip, parameters)


def _must_stay_in_graph(parameters: Iterable[Tensor]) -> bool:
    """Under `fullgraph=True` announcing is an error, which only unreduced gradients deserve."""
    if not (torch.compiler.is_dynamo_compiling() and _forbids_graph_breaks()):
        return False
    gradients = [Gradient.find(parameter) for parameter in parameters]
    return all(one is None or _has_been_reduced(one) for one in gradients)


def _has_been_reduced(gradient: Gradient) -> bool:
    if isinstance(gradient.watcher, Deferrer):
        return gradient.watcher.is_reduced
    return not isinstance(gradient.watcher, Reducer) or gradient.has_had_round()


@run_while_tracing
def _forbids_graph_breaks() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx().one_graph


def _wrap_clipping(clip: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(clip)
    def reduce_and_clip(parameters: Any, *arguments: Any, **options: Any) -> Any:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if not _must_stay_in_graph(listed):
            _announce(listed, None, lambda some: clip(some, *arguments, **options))
        # PyTorch warns of a generator that is empty, so that is passed on as it is.
        return clip(listed or parameters, *arguments, **options)

    return reduce_and_clip


def _wrap_scaling(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def reduce_and_check(self: GradScaler, optimizer: Any, *arguments: Any, **options: Any) -> Any:
        if self.is_enabled():
            _announce(parameters_of(optimizer), scaler=self)
        return method(self, optimizer, *arguments, **options)

    return reduce_and_check


@functools.cache
def intercept_early_uses() -> None:
    for name in ("unscale_", "step"):
        setattr(GradScaler, name, _wrap_scaling(getattr(GradScaler, name)))
    for decorated in (clip_grad_norm_, clip_grad_value_):
        # Inside its decorator, since the program may have imported the function already.
        clip = inspect.unwrap(decorated)
        for cell in decorated.__closure__ or ():
            if cell.cell_contents is clip:
                cell.cell_contents = _wrap_clipping(clip)
