"""Keeps torch.compile out of bookkeeping, which it would reach through step() and hooks.

PyTorch's public decorator imports the compiler, which takes a second, and slows every call. So the
marks that it leaves are set here.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from adaptrain._runtime import mode

Function = TypeVar("Function", bound=Callable[..., Any])


def skip_frames_of(function: Any) -> None:
    """Where the graph breaks at a call, the compiler must not try its parts one by one."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    frames.set_code_exec_strategy(function.__code__, strategy)


def break_graph_at(function: Any) -> None:
    """Raises AttributeError if this PyTorch keeps its marks in another way."""
    skip_frames_of(function)
    function._torchdynamo_disable = True
    function._torchdynamo_disable_msg = "only adaptrain's blocking calls on tensors can be traced"


def run_while_tracing(function: Function) -> Function:
    """Its result enters the graph as a constant, as with torch.compiler.assume_constant_result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def constant_mode() -> str:
    """The job's mode, for code that may be traced."""
    return mode()


def uncompiled(function: Function) -> Function:
    try:
        break_graph_at(function)
    except AttributeError:
        disabled: Function = torch.compiler.disable(function)  # type: ignore[no-untyped-call]
        return disabled
    return function
