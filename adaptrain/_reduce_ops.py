"""The reductions, by Horovod's names and numbers."""

import warnings

Average = 0
Sum = 1
Adasum = 2
Min = 3
Max = 4
Product = 5

SUPPORTED_OPS = (Average, Sum, Adasum, Min, Max, Product)

NOT_A_DERIVATIVE = (
    "As in Horovod, the gradient of a Min, Max or Product allreduce is that same allreduce, which "
    "is not its derivative. Detach the tensor if none is wanted."
)


def choose_op(op: int | None, average: bool | None = None) -> int:
    if average is not None:
        if op is not None:
            raise ValueError("Pass op or average, not both: op supersedes average.")
        warnings.warn("Pass op=Average or op=Sum in place of average.", DeprecationWarning, 5)
        return Average if average else Sum
    if op is None:
        return Average
    if op in SUPPORTED_OPS:
        return int(op)
    raise ValueError(f"op is {op!r}, but must be Average, Sum, Adasum, Min, Max or Product.")
