"""Where models, the optimizers of Keras 3 and the two kinds of Keras 2 keep their state."""

from collections.abc import Mapping
from typing import Any

from adaptrain.keras._flavour import keras_of


def innermost(optimizer: Any) -> Any:
    """The one that a LossScaleOptimizer wraps, or this one."""
    while (inner := getattr(optimizer, "inner_optimizer", None)) is not None:
        optimizer = inner
    return optimizer


def loss_scale_of(optimizer: Any) -> Any:
    """The factor in the gradients that a LossScaleOptimizer is given, or None for any other."""
    if not any("LossScaleOptimizer" in kind.__name__ for kind in type(optimizer).__mro__):
        return None
    # Keras 2 has them unscaled first.
    return optimizer.scale_loss(1.0) if hasattr(optimizer, "scale_loss") else 1.0


def has_state(optimizer: Any) -> bool:
    state = vars(innermost(optimizer))
    if any(state.get(mark) for mark in ("built", "_built", "_slots")):
        return True
    count = state.get("_iterations", state.get("iterations"))
    try:
        return count is not None and bool(count.numpy())
    except NotImplementedError:  # It is a session's.
        return True


def variables_of(optimizer: Any) -> list[Any]:
    variables = optimizer.variables
    listed = list(variables() if callable(variables) else variables)
    # Keras 2 leaves out the state of loss scaling, learning rates and Nadam's product.
    scaling = getattr(vars(optimizer).get("_loss_scale"), "_weights", {})
    settings = getattr(innermost(optimizer), "_hyper", {})
    state = vars(innermost(optimizer))
    extras = (
        *scaling.values(),
        *settings.values(),
        *map(state.get, ("_learning_rate", "_u_product")),
    )
    known = set(map(id, listed))
    return listed + [one for one in extras if hasattr(one, "assign") and id(one) not in known]


def slots_of(optimizer: Any, variable: Any) -> list[Any]:
    """The state that belongs to one of the model's variables."""
    optimizer = innermost(optimizer)
    state = vars(optimizer)
    if "_slots" in state:
        try:
            return [optimizer.get_slot(variable, name) for name in optimizer.get_slot_names()]
        except KeyError:
            return []
    places = state.get("_trainable_variables_indices") or state.get("_index_dict") or {}
    if (place := places.get(optimizer._var_key(variable))) is None:
        return []
    return [
        slots[place]
        for name, slots in state.items()
        if isinstance(slots, list) and len(slots) == len(places) and name != "_variables"
    ]


def velocities_of(optimizer: Any) -> list[Any]:
    """Those of SGD and RMSprop with momentum, which have the learning rate multiplied in."""
    optimizer = innermost(optimizer)
    state = vars(optimizer)
    if "_slots" in state:
        return [slots["momentum"] for slots in state["_slots"].values() if "momentum" in slots]
    if not {"SGD", "RMSprop"} & {kind.__name__ for kind in type(optimizer).__mro__}:
        return []
    velocities = state.get("momentums") or state.get("_momentums") or []
    return [one for one in velocities if one is not None]


def optimizers_of(model: Any) -> list[Any]:
    """A model with a train_step of its own may have several, in lists and dicts too."""
    found = [getattr(model, "optimizer", None)]
    for name in sorted(vars(model)):
        held = vars(model)[name]
        members = held.values() if isinstance(held, Mapping) else held
        found += members if isinstance(held, Mapping | list | tuple) else [held]
    optimizers = (one for one in found if hasattr(type(one), "apply_gradients") and keras_of(one))
    return list({id(one): one for one in optimizers}.values())


def weights_of(model: Any) -> list[Any]:
    try:
        # Not `variables`, which has the seeds that give each rank its own dropout.
        weights = model.weights
    except ValueError:  # Keras 2 refuses for some models that are not built.
        return []
    # Keras 2 lists its vocabularies too.
    return [one for one in weights if hasattr(one, "assign") and one.dtype != "string"]


def shared_variables(
    weights: list[Any], optimizers: list[Any], local: list[Any]
) -> tuple[list[Any], list[Any]]:
    """The weights and the optimizers' state, without what belongs to the `local` variables."""
    slots = [slot for one in optimizers for variable in local for slot in slots_of(one, variable)]
    excluded = set(map(id, (*local, *slots)))
    state = [variable for one in optimizers for variable in variables_of(one)]
    return (
        [one for one in weights if id(one) not in excluded],
        [one for one in state if id(one) not in excluded],
    )
