"""How a TorchState reaches into objects that the program goes on using, and so cannot replace."""

from typing import Any

import torch
from adaptrain.torch._elastic.sampler import ElasticSampler
from adaptrain.torch._parameters import parameters_of
from adaptrain.torch._state import load_optimizer_state
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.nn.parameter import is_lazy


class Handler:
    """For anything with a state_dict, such as a scheduler."""

    def contents(self, value: Any) -> Any:
        return value.state_dict()

    def load(self, value: Any, contents: Any) -> None:
        """`value` may keep parts of `contents`."""
        value.load_state_dict(contents)

    def drop_half_made_step(self, value: Any) -> None:
        pass


class _Module(Handler):
    def contents(self, value: torch.nn.Module) -> Any:
        contents = value.state_dict()
        if lazy := next((key for key, one in contents.items() if is_lazy(one)), None):
            raise ValueError(
                f"The model's {lazy!r} has no shape yet. Run a forward pass before giving a lazy "
                "module to TorchState."
            )
        return contents

    def drop_half_made_step(self, value: torch.nn.Module) -> None:
        for parameter in value.parameters():
            parameter.grad = None


class _Parameter(Handler):
    def contents(self, value: Tensor) -> Tensor:
        return value.detach()

    def load(self, value: Tensor, contents: Tensor) -> None:
        if contents.shape != value.shape:
            raise ValueError(
                f"A parameter of shape {tuple(value.shape)} cannot take values of shape "
                f"{tuple(contents.shape)}. Build the same model on every rank."
            )
        with torch.no_grad():
            value.copy_(contents)

    def drop_half_made_step(self, value: Tensor) -> None:
        value.grad = None


class _Optimizer(Handler):
    def load(self, value: torch.optim.Optimizer, contents: Any) -> None:
        # A group that was added since then stays, with no state.
        if 0 < (known := len(contents.get("param_groups", ()))) < len(value.param_groups):
            contents["param_groups"] += value.state_dict()["param_groups"][known:]
        load_optimizer_state(value, contents)

    def drop_half_made_step(self, value: torch.optim.Optimizer) -> None:
        value.zero_grad()
        for parameter in parameters_of(value):
            parameter.grad = None


class _Scaler(Handler):
    def drop_half_made_step(self, value: GradScaler) -> None:
        # It would refuse to unscale again before update(), which only ends a whole step.
        getattr(value, "_per_optimizer_states", {}).clear()


class _Sampler(Handler):
    def contents(self, value: ElasticSampler) -> Any:
        return value.state_dict(), value.seed, value._was_iterated

    def load(self, value: ElasticSampler, contents: Any) -> None:
        progress, value.seed, was_iterated = contents
        value.load_state_dict(progress)
        value._was_iterated = was_iterated

    def drop_half_made_step(self, value: ElasticSampler) -> None:
        value.reset()


class _Several(Handler):
    """For a list, tuple or dict of such objects."""

    def contents(self, value: Any) -> dict[Any, Any]:
        return {key: handler.contents(one) for key, one, handler in _members(value)}

    def load(self, value: Any, contents: dict[Any, Any]) -> None:
        members = _members(value)
        if missing := set(contents) - {key for key, _, _ in members}:
            raise ValueError(f"The state's {type(value).__name__} has no {missing.pop()!r}.")
        for key, one, handler in members:
            if key in contents:
                handler.load(one, contents[key])


def _members(value: Any) -> list[tuple[Any, Any, Handler]]:
    """Empty unless every member has a handler."""
    members = []
    for key, one in value.items() if isinstance(value, dict) else enumerate(value):
        if (handler := _single_handler(one)) is None:
            return []
        members.append((key, one, handler))
    return members


def _single_handler(value: object) -> Handler | None:
    if isinstance(value, Tensor):
        return _Parameter() if value.requires_grad and value.is_leaf else None
    if not all(hasattr(type(value), name) for name in ("state_dict", "load_state_dict")):
        return None
    if isinstance(value, torch.nn.Module):
        return _Module()
    if isinstance(value, ElasticSampler):
        return _Sampler()
    if isinstance(value, GradScaler):
        return _Scaler()
    return _Optimizer() if hasattr(value, "param_groups") else Handler()


def handler_for(value: object) -> Handler | None:
    """None for a plain value, which is copied and replaced."""
    if handler := _single_handler(value):
        return handler
    return _Several() if isinstance(value, (list, tuple, dict)) and _members(value) else None


def handled_in(value: object) -> list[tuple[Any, Handler]]:
    """The objects that stay in place, with their handlers."""
    handler = handler_for(value)
    if isinstance(handler, _Several):
        return [(one, its_handler) for _, one, its_handler in _members(value)]
    return [(value, handler)] if handler else []
