"""Optimizers make their variables in their first step. This makes them earlier, or undoes that."""

import warnings
from typing import Any

import numpy as np

from adaptrain._variables import Array
from adaptrain.keras._anatomy import innermost, variables_of
from adaptrain.keras._copies import twin_of
from adaptrain.keras._flavour import IS_KERAS_2, read


def create_settings(optimizer: Any) -> None:
    """A legacy optimizer makes even its counter and its learning rate only when it needs them."""
    if "_hyper" in vars(inner := innermost(optimizer)):
        _ = inner.iterations
        inner._create_hypers()


def built_for(optimizer: Any, weights: list[Any]) -> list[Any]:
    """The variables that it keeps state for. Keras 2 gives None for those that are no `weights`."""
    if not IS_KERAS_2:
        return list(optimizer._trainable_variables) if optimizer.built else []
    state = vars(innermost(optimizer))
    by_key = {getattr(one, "_unique_id", None): one for one in weights}
    if "_slots" in state:
        by_key.update({getattr(one, "_shared_name", None): one for one in weights})
    return list(map(by_key.get, state.get("_slots") or state.get("_index_dict") or ()))


def build(optimizer: Any, variables: list[Any]) -> None:
    if not IS_KERAS_2:
        optimizer.build(variables)
        optimizer.built = True
    elif "_slots" in vars(inner := innermost(optimizer)):
        inner._create_all_weights(variables)
    else:
        inner.build(variables)


def initial_values(optimizer: Any, made: list[Any], weights: list[Any]) -> list[Array]:
    """What the variables that building has `made` held at first. Not all start from zero."""
    inner = innermost(optimizer)
    inner_ids = set(map(id, variables_of(inner)))
    of_inner = [one for one in made if id(one) in inner_ids]
    values = {id(one): np.zeros_like(read(one)) for one in made}
    if id(scale := vars(optimizer).get("dynamic_scale")) in values:
        values[id(scale)] += optimizer.initial_scale
    try:
        fresh = _values_of_a_new_one(inner, built_for(inner, weights))
        values.update(zip(map(id, of_inner), fresh, strict=True))
    except Exception as error:
        warnings.warn(
            f"{type(inner).__name__} was built after the last commit, and no new one can be made "
            f"to compare ({error}), so its state goes back to zeros. Call "
            "optimizer.build(variables) before making the state.",
            RuntimeWarning,
            stacklevel=1,
        )
    return [values[id(one)] for one in made]


def _values_of_a_new_one(optimizer: Any, variables: list[Any]) -> list[Array]:
    # With a plain rate, since a program's own schedule may have no config.
    twin = twin_of(optimizer, type(optimizer))
    vars(twin)["_learning_rate"] = 0.0
    if "_hyper" in vars(twin):
        vars(twin)["_hyper"] = {**twin._hyper, "learning_rate": 0.0}
    fresh = type(optimizer).from_config(twin.get_config())
    create_settings(fresh)
    before = set(map(id, variables_of(fresh)))
    build(fresh, variables)
    return [read(one) for one in variables_of(fresh) if id(one) not in before]
