"""Makes Keras's optimizers distributed."""

import functools
from collections.abc import Callable
from typing import Any

from adaptrain._exchange import Exchange
from adaptrain._recipe import Recipe
from adaptrain._updates import Updater, unzip
from adaptrain.keras._anatomy import has_state, innermost
from adaptrain.keras._backend import BackendExchange, untraced
from adaptrain.keras._flavour import BACKEND, keras_of
from adaptrain.keras._interception import (
    Holder,
    intercept_loss_scaling,
    routed_methods,
    updater_of,
)


def distributed_copy(
    optimizer: Any,
    recipe: Recipe,
    passes: int,
    averages_passes: bool,
    scale_local_gradients: bool,
    local_layers: Any = None,
) -> Any:
    if keras_of(optimizer) is None or not hasattr(optimizer, "apply_gradients"):
        raise TypeError(
            f"optimizer is {optimizer!r}, but must be an instance of a Keras optimizer."
        )
    if updater_of(optimizer) is not None:
        raise ValueError("The optimizer is a DistributedOptimizer already.")
    if passes != 1 and getattr(innermost(optimizer), "gradient_accumulation_steps", None):
        raise ValueError(
            "backward_passes_per_step and the optimizer's gradient_accumulation_steps both count "
            "passes. Use one of them."
        )

    def make_updater() -> Updater:
        exchange: Exchange = BackendExchange(recipe, scale_local_gradients, local_layers)
        return Updater(exchange, passes, averages_passes)

    return distribute(_copy(optimizer), make_updater)


def distribute(optimizer: Any, make_updater: Callable[[], Updater]) -> Any:
    """Changes the optimizer itself."""
    keras = keras_of(optimizer)
    if BACKEND != "tensorflow" and not hasattr(keras, "ops"):
        raise RuntimeError("Keras 2's optimizers need TF_USE_LEGACY_KERAS=1 in the environment.")
    intercept_loss_scaling(keras)
    vars(optimizer)["_adaptrain"] = Holder(make_updater())
    object.__setattr__(optimizer, "__class__", _subclass(keras, type(optimizer), make_updater))
    return optimizer


def _copy(optimizer: Any) -> Any:
    """A program may wrap one fresh optimizer twice, for two models. One with state keeps it."""
    if not has_state(optimizer) and (fresh := _from_config(optimizer)) is not None:
        return fresh
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer))
    return twin


def _from_config(optimizer: Any) -> Any:
    """None if that would lose something, as with a schedule of the program's own."""
    state = vars(innermost(optimizer))
    settings = (state.get("_learning_rate"), *state.get("_hyper", {}).values())
    if any(callable(one) and not hasattr(one, "get_config") for one in settings):
        return None
    try:
        fresh = type(optimizer).from_config(optimizer.get_config())
    except Exception:
        return None
    exclusions = {name: value for name, value in state.items() if "exclude_from_weight" in name}
    vars(innermost(fresh)).update(exclusions)
    return fresh


def _subclass(keras: Any, base: Any, make_updater: Callable[[], Updater]) -> type:
    """It is saved as its base, so that the file loads without adaptrain."""

    @functools.wraps(base.__init__)
    def initialise(self: Any, *arguments: Any, **options: Any) -> None:
        base.__init__(self, *arguments, **options)
        vars(self)["_adaptrain"] = Holder(make_updater())

    is_built_in = getattr(keras.optimizers, base.__name__, None) is base and hasattr(keras, "ops")
    added = (register_local_var, compute_gradients, get_gradients)
    kind: type = type(base)(
        base.__name__,
        (base,),
        {
            **{method.__name__: method for method in added if not hasattr(base, method.__name__)},
            **routed_methods(base),
            **({"variables": _callable_variables(base)} if hasattr(keras, "ops") else {}),
            "__init__": initialise,
            "__module__": "keras.optimizers" if is_built_in else base.__module__,
        },
    )
    package, separator, name = keras.utils.get_registered_name(base).partition(">")
    if separator:
        # Both get the name, and the later one is what the name loads.
        for one in (kind, base):
            keras.utils.register_keras_serializable(package, name)(one)
    return kind


class _CallableList(list[Any]):
    def __call__(self) -> list[Any]:
        return self


def _callable_variables(base: Any) -> property:
    """Horovod's programs call it, as a method of Keras 2."""
    return property(lambda self: _CallableList(base.variables.fget(self)))


def register_local_var(self: Any, var: Any) -> None:
    """Leaves this variable's gradient out of the reduction."""
    self._adaptrain.updater.exchange.add_local(var)


@untraced
def compute_gradients(self: Any, loss: Any, var_list: Any, tape: Any = None) -> Any:
    """Pairs of a reduced gradient and its variable. `loss` is a function, or was made on `tape`."""
    if BACKEND != "tensorflow":
        raise NotImplementedError("compute_gradients needs TensorFlow. Pass gradients to apply.")
    import tensorflow as tf

    if tape is None and not callable(loss):
        raise ValueError("A loss that is a tensor needs the tape that recorded it.")
    if callable(loss):
        with tf.GradientTape() if tape is None else tape as tape:
            loss = loss()
    variables = tf.nest.flatten(var_list() if callable(var_list) else var_list)
    return self._adaptrain.updater.compute(
        lambda: zip(tape.gradient(loss, variables), variables, strict=True)
    )


@untraced
def get_gradients(self: Any, loss: Any, params: Any) -> Any:
    """The reduced gradients of a tensor in the graph that is being built."""
    if BACKEND != "tensorflow":
        raise NotImplementedError("get_gradients needs TensorFlow. Pass gradients to apply.")
    import tensorflow as tf

    from adaptrain.tensorflow._exchange import backend_variable

    variables = tf.nest.flatten(params)
    sources = list(map(backend_variable, variables))
    pairs = self._adaptrain.updater.compute(
        lambda: zip(tf.gradients(loss, sources), variables, strict=True)
    )
    return unzip(pairs)[0]
