"""The one call in which ranks tell each other which gradients they have.

It is a Max, so that ranks that have joined count for nothing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from adaptrain._arrays import arrays
from adaptrain._errors import HorovodInternalError
from adaptrain._losses import allreduce_and_missed
from adaptrain._recipe import Recipe
from adaptrain._reduce_ops import Max
from adaptrain.torch._gradient import Gradient

# A gradient's form is 0 if there is none, its number of sparse dimensions, or this.
_DENSE = 1 << 16


@dataclass(frozen=True)
class Census:
    # For each member of the process set, whether it takes part. If not, it has joined or is lost.
    present: list[bool]
    lost: list[int]
    is_stale: bool
    # The gradients that are local on some rank. One that is dense anywhere counts as dense.
    dense: set[Gradient]
    sparse_dims: dict[Gradient, int]
    # From 1, in the order of readiness on the first rank, and 0 for the rest.
    places: list[int]


def take_census(
    name: str,
    recipe: Recipe,
    gradients: Sequence[Gradient],
    must_agree: Mapping[str, int],
    is_stale: bool,
    places: Mapping[Gradient, int],
) -> Census:
    """`must_agree` has values, under the complaint to raise if they differ between ranks."""
    process_set, count = recipe.process_set, len(gradients)
    present = [0] * recipe.size
    present[recipe.own_place] = 1
    grads = [gradient.parameter.grad for gradient in gradients]
    stays_sparse = not recipe.sparse_as_dense
    report = [
        *(sign * value for value in must_agree.values() for sign in (1, -1)),
        is_stale,
        *present,
        *[gradient.is_local() for gradient in gradients],
        *[
            0 if grad is None else grad.sparse_dim() if stays_sparse and grad.is_sparse else _DENSE
            for grad in grads
        ],
        *[places.get(gradient, 0) for gradient in gradients],
    ]
    highest, lost = allreduce_and_missed(
        arrays, np.array(report, np.int64), name=f"{name}.census", op=Max, process_set=process_set
    )

    answers = iter(highest.tolist())
    for complaint in must_agree:
        if next(answers) != -next(answers):
            raise HorovodInternalError(complaint)
    is_stale, *rest = answers
    present, rest = rest[: len(present)], rest[len(present) :]
    triples = zip(gradients, rest[:count], rest[count : 2 * count], strict=True)
    forms = {gradient: form for gradient, is_used, form in triples if is_used}
    return Census(
        present=list(map(bool, present)),
        lost=lost,
        is_stale=is_stale,
        dense={gradient for gradient, form in forms.items() if form == _DENSE},
        sparse_dims={gradient: form for gradient, form in forms.items() if form != _DENSE},
        places=rest[2 * count :],
    )
