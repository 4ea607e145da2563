"""Custom calls for functions with `jit_compile=True`, where XLA refuses ordinary ops."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from adaptrain._native import DATA_TYPES
from adaptrain._submission import unsupported_dtype
from adaptrain.tensorflow import _graphs, _turns
from adaptrain.tensorflow._library import xla_fault

_REMEDY = "Pass jit_compile=False to tf.function or to Keras's compile()."
_ELEMENTS = {
    "bool": "i1",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"ui{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    "bfloat16": "bf16",
    "complex64": "complex<f32>",
    "complex128": "complex<f64>",
}


def refusal(collective: str) -> NotImplementedError:
    return NotImplementedError(
        f"{collective} cannot be compiled by XLA: only allreduce and broadcast can. {_REMEDY}"
    )


def call(
    turn: Any, serial: Any, numbers: list[int], scales: Any, name: Any, tensors: Sequence[Any]
) -> list[Any]:
    """The call's own serial number, and its results.

    `numbers` are the collective, the op, the root and the process set.
    """
    header = tf.constant([*numbers, *(DATA_TYPES[one.dtype.name] for one in tensors)], tf.int64)
    # These calls block, so all ranks must make them in one order. XLA orders only by data, and so
    # each call takes a value from the one before.
    before = tf.raw_ops.ReadVariableOp(resource=turn, dtype=tf.float32)
    operands = [tf.reshape(before, []), serial, header, scales, name, *tensors]
    after, *results = _custom_call(
        "adaptrain_collective", operands, [0, 1, *range(5, len(operands))]
    )
    tf.raw_ops.AssignVariableOp(resource=turn, value=after)
    return results


def ask(question: int, process_set_id: int) -> Any:
    check_usable([])
    operands = [tf.constant([question, process_set_id], tf.int64), tf.constant(0)]
    return _custom_call("adaptrain_question", operands, [1])[0]


def _custom_call(target: str, operands: list[Any], results_like: list[int]) -> list[Any]:
    from tensorflow.compiler.tf2xla.python import xla

    likes = [operands[place] for place in results_like]
    results = xla.call_module(
        operands,
        version=9,
        module=_module(target, operands, results_like),
        Tout=[like.dtype for like in likes],
        Sout=[like.shape for like in likes],
        platforms=["CPU"],
    )
    return list(results)


def check_usable(operands: Sequence[Any]) -> None:
    if fault := xla_fault():
        raise NotImplementedError(
            f"adaptrain cannot use the XLA of TensorFlow {tf.__version__}: {fault}. {_REMEDY}"
        )
    if _graphs.in_session() or _turns.is_saving():
        raise NotImplementedError(
            f"Collectives cannot be compiled in a session's graph or a SavedModel. {_REMEDY}"
        )
    if unknown := [one.dtype.name for one in operands if one.dtype.name not in _ELEMENTS]:
        raise unsupported_dtype(unknown[0])
    if tf.config.get_visible_devices("GPU"):
        raise NotImplementedError(f"Collectives can be compiled only for the CPU. {_REMEDY}")
    if any(operand.shape.rank is None for operand in operands):
        raise ValueError(
            "Under XLA, a collective's tensor needs a known number of dimensions. Give it one with "
            "tf.ensure_shape."
        )


def _module(target: str, operands: list[Any], results_like: list[int]) -> str:
    """StableHLO for one custom call, whose results have the types of some of its operands."""
    types = list(map(_type_of, operands))
    values = [f"%arg{place}" for place in range(len(operands))]
    parameters = ", ".join(f"{value}: {kind}" for value, kind in zip(values, types, strict=True))
    returned = ", ".join(types[place] for place in results_like)
    lines, options = [], "api_version = 4 : i32, backend_config = {}, has_side_effect = true"
    if not all(operands[place].shape.is_fully_defined() for place in results_like):
        # XLA knows all sizes by the time it compiles, and takes the results' from these operands.
        places = list(range(len(values), len(values) + len(results_like)))
        options += f", indices_of_shape_operands = dense<{places}> : tensor<{len(places)}xi64>"
        for place in results_like:
            lines += _shape_lines(values[place], types[place], operands[place].shape.rank)
            values.append(f"{values[place]}_shape")
            types.append(f"tensor<{operands[place].shape.rank}xi32>")
    results = ", ".join(f"%result{place}" for place in results_like)
    body = "\n".join(lines)
    return f"""
        module @adaptrain attributes {{jax.uses_shape_polymorphism = true}} {{
          func.func public @main({parameters}) -> ({returned}) {{
            {body}
            {results} = stablehlo.custom_call @{target}({", ".join(values)}) {{{options}}}
                : ({", ".join(types)}) -> ({returned})
            return {results} : {returned}
          }}
        }}"""


def _shape_lines(value: str, kind: str, rank: int) -> list[str]:
    if rank == 0:
        return [f"{value}_shape = stablehlo.constant dense<> : tensor<0xi32>"]
    lines = []
    for axis in range(rank):
        size = f"{value}_{axis}"
        lines += [
            f"{size} = stablehlo.get_dimension_size {value}, dim = {axis}",
            f"    : ({kind}) -> tensor<i32>",
            f"{size}_1 = stablehlo.reshape {size} : (tensor<i32>) -> tensor<1xi32>",
        ]
    sizes = ", ".join(f"{value}_{axis}_1" for axis in range(rank))
    signature = f"({', '.join(['tensor<1xi32>'] * rank)}) -> tensor<{rank}xi32>"
    return [*lines, f"{value}_shape = stablehlo.concatenate {sizes}, dim = 0 : {signature}"]


def _type_of(tensor: Any) -> str:
    extents = "".join(f"{'?' if extent is None else extent}x" for extent in tensor.shape)
    return f"tensor<{extents}{_ELEMENTS[tensor.dtype.name]}>"
