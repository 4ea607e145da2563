"""One collective on a list of tensors, as an op or under XLA, and its gradient."""

import contextlib
import enum
import functools
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import tensorflow as tf
from adaptrain._native import ALLGATHER, ALLREDUCE, ALLTOALL, BROADCAST, REDUCESCATTER
from adaptrain._reduce_ops import NOT_A_DERIVATIVE, Average, Max, Min, Product, Sum
from adaptrain.tensorflow import _graphs, _xla
from adaptrain.tensorflow._library import ops

_NAMES = {
    ALLGATHER: "allgather",
    ALLREDUCE: "allreduce",
    ALLTOALL: "alltoall",
    BROADCAST: "broadcast",
    REDUCESCATTER: "reducescatter",
}


class Question(enum.IntEnum):
    RANK = 0
    SIZE = 1
    LOCAL_RANK = 2
    LOCAL_SIZE = 3
    INCLUDED = 4
    PLACE_IN_SET = 5


def ask(question: Question, process_set_id: int = 0, name: str | None = None) -> Any:
    """An int32 that is looked up when the graph runs, since the job may have changed by then."""
    if _graphs.is_compiling():
        return _xla.ask(question, process_set_id)
    with _on_host():
        return ops.adaptrain_question(question=question, process_set_id=process_set_id, name=name)


def join_op() -> Any:
    if _graphs.is_compiling():
        raise _xla.refusal("join")
    with _on_host():
        return ops.adaptrain_join(_graphs.turns_for_join())


class Call(NamedTuple):
    collective: int
    # Without one, eager calls pair by their sequence, and those of a graph by their order in it.
    name: str = ""
    process_set_id: int = 0
    op: int = Sum
    root_rank: int = 0
    prescale: float = 1.0
    postscale: float = 1.0
    with_joined: bool = False
    # Whether only the name counts, wherever in a session's graph the op is.
    is_verbatim: bool = False
    # Added to the error if the ranks disagree.
    advice: str = ""
    is_compiled: bool = False

    def run(self, tensors: Sequence[Any], splits: Any = None) -> tuple[list[Any], Any]:
        """The results and, for each tensor of an allgather or alltoall, each member's rows."""
        if tf.executing_eagerly():
            return self._run_eagerly(tensors, splits)
        name = _graphs.unique_name(self.name or _NAMES[self.collective], self.process_set_id)
        if self.is_compiled or _graphs.is_compiling():
            return self._replace(name=name, is_compiled=True)._compile(tensors), None
        with _on_host():
            return self._add_op(
                _encode(name),
                tf.constant([self.prescale, self.postscale], tf.float64),
                tf.constant([], tf.int64) if splits is None else splits,
                _graphs.turn_of(name, self.process_set_id),
                tensors,
                named_by_node=not self.is_verbatim and _graphs.needs_node_name(),
            )

    def _run_eagerly(self, tensors: Sequence[Any], splits: Any) -> tuple[list[Any], Any]:
        name, scales, no_splits = _eager_constants(self.name, self.prescale, self.postscale)
        splits = no_splits if splits is None else splits
        return self._add_op(name, scales, splits, _eager_turn(), tensors, blocks=True)

    def _add_op(self, *inputs: Any, **attributes: bool) -> tuple[list[Any], Any]:
        rows, results = getattr(ops, f"adaptrain_{_NAMES[self.collective]}")(
            *inputs,
            reduction=self.op,
            root_rank=self.root_rank,
            process_set_id=self.process_set_id,
            with_joined=self.with_joined,
            advice=self.advice,
            **attributes,
        )
        return list(results), rows

    def _compile(self, tensors: Sequence[Any]) -> list[Any]:
        if self.collective not in (ALLREDUCE, BROADCAST):
            raise _xla.refusal(_NAMES[self.collective])
        numbers = [self.collective, self.op, self.root_rank, self.process_set_id]

        def differentiable(*inputs: Any) -> tuple[list[Any], Any]:
            results = _xla.call(
                numbers, [self.prescale, self.postscale], _encode(self.name), inputs
            )
            return results, lambda *gradients: self.pull_back(inputs, None, gradients)

        return list(tf.custom_gradient(differentiable)(*tensors))

    def pull_back(self, inputs: Sequence[Any], rows: Any, gradients: Sequence[Any]) -> list[Any]:
        """The inputs' gradients, by Horovod's conventions."""
        places = [place for place, one in enumerate(inputs) if _has_gradient(one)]
        if not places:
            return [None] * len(inputs)
        if self.collective == ALLGATHER:
            rows = tf.gather(tf.reshape(rows, [len(inputs), -1]), places)
        found = self._replace(name=self.name and f"{self.name}.gradient", advice="")._pull_back(
            [inputs[place] for place in places],
            rows,
            [tf.convert_to_tensor(gradients[place]) for place in places],
        )
        by_place = dict(zip(places, found, strict=True))
        return [by_place.get(place) for place in range(len(inputs))]

    def _pull_back(self, inputs: list[Any], rows: Any, gradients: list[Any]) -> list[Any]:
        def run(collective: int, op: int) -> list[Any]:
            call = Call(
                collective, self.name, self.process_set_id, op, is_compiled=self.is_compiled
            )
            return call.run(gradients)[0]

        if self.collective == ALLREDUCE:
            if self.op in (Min, Max, Product):
                warnings.warn(NOT_A_DERIVATIVE, stacklevel=1)
            return self.run(gradients)[0]
        if self.collective == BROADCAST:
            rank = _xla.ask(Question.RANK, 0) if self.is_compiled else ask(Question.RANK)
            is_root = tf.equal(rank, self.root_rank)
            return [tf.where(is_root, one, tf.zeros_like(one)) for one in run(ALLREDUCE, Average)]
        if self.collective == ALLGATHER:
            place = ask(Question.PLACE_IN_SET, self.process_set_id)
            triples = zip(
                run(ALLREDUCE, Average), tf.unstack(rows, len(inputs)), inputs, strict=True
            )
            return [_own_rows(*triple, place) for triple in triples]
        if self.collective == ALLTOALL:
            (returned,), _ = self.run(gradients, rows)
            # Rows beyond the splits went nowhere.
            surplus = tf.zeros_like(inputs[0][tf.shape(returned)[0] :])
            return [tf.concat([returned, surplus], 0)]
        factor = tf.constant(self.prescale * self.postscale, tf.float64)
        if self.op == Sum:
            factor *= tf.cast(ask(Question.SIZE, self.process_set_id), tf.float64)
        return [whole * tf.cast(factor, whole.dtype) for whole in run(ALLGATHER, Sum)]


def _on_host() -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if tf.executing_eagerly() else tf.device("/CPU:0")


def _encode(name: str) -> Any:
    return tf.constant(np.frombuffer(name.encode(), np.uint8))


@functools.lru_cache(maxsize=256)
def _eager_constants(name: str, prescale: float, postscale: float) -> tuple[Any, Any, Any]:
    return _encode(name), tf.constant([prescale, postscale], tf.float64), tf.constant([], tf.int64)


@functools.cache
def _eager_turn() -> Any:
    return _graphs.common_turn().handle


def _has_gradient(tensor: Any) -> bool:
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


def _own_rows(whole: Any, rows: Any, own: Any, place: Any) -> Any:
    first = tf.reduce_sum(rows[:place])
    return tf.reshape(whole[first : first + rows[place]], tf.shape(own))


def _differentiate(collective: int, op: Any, _: Any, *gradients: Any) -> list[Any]:
    name, scales, _, _, *inputs = op.inputs
    call = Call(
        collective,
        tf.get_static_value(name).tobytes().decode(),
        op.get_attr("process_set_id"),
        op.get_attr("reduction"),
        op.get_attr("root_rank"),
        *tf.get_static_value(scales).tolist(),
    )
    rows, *results = op.outputs
    filled = [
        tf.zeros_like(result) if gradient is None and _has_gradient(result) else gradient
        for gradient, result in zip(gradients, results, strict=True)
    ]
    return [None] * 4 + call.pull_back(inputs, rows, filled)


for _collective, _name in _NAMES.items():
    tf.RegisterGradient(f"Adaptrain{_name.title()}")(functools.partial(_differentiate, _collective))
tf.no_gradient("AdaptrainJoin")
tf.no_gradient("AdaptrainQuestion")
