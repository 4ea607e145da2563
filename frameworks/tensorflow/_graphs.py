"""Gives the calls in a graph names on which ranks agree, and an order where they need one.

Ranks run a graph's ops in different orders, so each call needs a name of its own. But a function
may be called twice, and two functions may use one name. So each name has a *turn*: a variable that
its ops take as an input and never touch. TensorFlow runs ops that share a variable in program
order, across functions, branches and loops, and leaves all others free to overlap.
"""

import contextlib
import functools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import tensorflow as tf
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.saved_model.save_context import in_save_context

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass
class _Record:
    uses: Counter[tuple[int, str]] = field(default_factory=Counter)
    has_joined: bool = False


_records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()
_turns: dict[tuple[int, str], Any] = {}


def unconverted(function: Function) -> Function:
    """Keeps AutoGraph out of the function and of all that it calls."""
    return tf.autograph.experimental.do_not_convert(function)  # type: ignore[no-any-return]


def is_compiling() -> bool:
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def in_session() -> bool:
    """Whether the outermost graph is one for a tf.compat.v1 session."""
    return not tf.compat.v1.executing_eagerly_outside_functions()


def once(results: Any) -> contextlib.AbstractContextManager[Any]:
    """Ops that are made within it wait for the ops and tensors in a nested structure."""
    parts = [
        one.values if isinstance(one, tf.IndexedSlices) else one for one in tf.nest.flatten(results)
    ]
    awaited = [one for one in parts if isinstance(one, tf.Operation) or tf.is_tensor(one)]
    return tf.control_dependencies(awaited)  # type: ignore[no-any-return]


def descendants(tensors: list[Any]) -> dict[int, Any]:
    """By id: these tensors of a graph, and all that are computed from their values."""
    reached: dict[int, Any] = {}
    waiting = [one for one in tensors if tf.is_symbolic_tensor(one)]
    while waiting:
        if id(tensor := waiting.pop()) not in reached:
            reached[id(tensor)] = tensor
            waiting += [output for op in tensor.consumers() for output in op.outputs]
    return reached


def hidden_variable(shape: Any, dtype: Any) -> Any:
    """Zeros that no layer, collection, tape or tf.function takes for a variable of the program."""
    with tf.init_scope(), tf.name_scope("adaptrain"):
        return ResourceVariable(lambda: tf.zeros(shape, dtype), trainable=False, collections=[])


def unique_name(name: str, process_set_id: int) -> str:
    """Counts in this graph alone, since ranks may differ in which others they have traced."""
    uses = _record(tf.compat.v1.get_default_graph()).uses
    uses[process_set_id, name] += 1
    count = uses[process_set_id, name]
    return name if count == 1 else f"{name}#{count}"


def needs_node_name() -> bool:
    """Whether an op may run twice at once for want of turns, and so needs its place in its name."""
    graph = tf.compat.v1.get_default_graph()
    may_repeat = graph.building_function or getattr(graph, "_control_flow_context", None)
    return bool(may_repeat) and not _has_turns()


def turn_of(name: str, process_set_id: int) -> Any:
    if not _has_turns():
        return tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name="adaptrain")
    if any(_record(graph).has_joined for graph in _enclosing_graphs()):
        # A turn that is new would not be ordered after the join.
        return _turns.setdefault((process_set_id, name), common_turn()).handle
    if (process_set_id, name) not in _turns:
        _turns[process_set_id, name] = _new_turn()
    return _turns[process_set_id, name].handle


def turns_for_join() -> list[Any]:
    """All of them: a rank that has joined can make no call."""
    if tf.executing_eagerly() or not _has_turns():
        return []
    for graph in _enclosing_graphs():
        _record(graph).has_joined = True
    return list({id(turn): turn.handle for turn in (common_turn(), *_turns.values())}.values())


@functools.cache
def common_turn() -> Any:
    """For calls that need no other turn, or that block and so must all be in one order."""
    return _new_turn()


def _new_turn() -> Any:
    with tf.init_scope(), tf.device("/CPU:0"):
        return hidden_variable([], tf.float32)


def _has_turns() -> bool:
    # Sessions do not order ops, and a SavedModel refuses variables that its object does not own.
    return not (in_session() or in_save_context())


def _record(graph: Any) -> _Record:
    return _records.setdefault(graph, _Record())


def _enclosing_graphs() -> Iterator[Any]:
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and graph.building_function:
        yield graph
        graph = getattr(graph, "outer_graph", None)
