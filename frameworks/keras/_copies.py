"""Copies of optimizers that lose none of their settings or state."""

import copy
import types
from typing import Any

import numpy as np

from adaptrain.keras._anatomy import has_state, innermost


def copy_of(optimizer: Any) -> Any:
    """A program may wrap one fresh optimizer twice, for two models. One with state shares it."""
    if not has_state(optimizer) and (fresh := _from_config(optimizer)) is not None:
        return fresh
    return twin_of(optimizer, type(optimizer))


def twin_of(optimizer: Any, kind: type) -> Any:
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(optimizer))
    return twin


def _from_config(optimizer: Any) -> Any:
    """None if that would lose something, as with a schedule of the program's own."""
    state = vars(innermost(optimizer))
    rates = (state.get("_learning_rate"), *state.get("_hyper", {}).values())
    if any(callable(one) and not hasattr(one, "get_config") for one in rates):
        return None
    try:
        fresh = type(optimizer).from_config(optimizer.get_config())
    except Exception:
        return None
    # No config has the exclusions from weight decay, and a subclass's may lack its own arguments.
    for original, other in ((optimizer, fresh), (innermost(optimizer), innermost(fresh))):
        for name, value in vars(original).items():
            if "exclude_from_weight_decay" in name or _is_setting(value):
                vars(other)[name] = copy.copy(value)
    return fresh


def _is_setting(value: Any) -> bool:
    if isinstance(value, list | tuple | set | dict):
        items = value.values() if isinstance(value, dict) else value
        return bool(value) and all(map(_is_setting, items))
    return isinstance(value, int | float | str | np.number | np.ndarray | types.FunctionType)
