"""An optimizer's parameters, and their names."""

from collections import Counter
from collections.abc import Iterable

from torch import Tensor
from torch.optim import Optimizer


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def check_names(optimizer: Optimizer, named_parameters: Iterable[tuple[str, Tensor]]) -> None:
    pairs = list(named_parameters)
    if not all(isinstance(pair, tuple) and len(pair) == 2 for pair in pairs):
        raise ValueError(
            "named_parameters must hold (name, parameter) tuples: pass model.named_parameters()."
        )
    counts = Counter(name for name, _ in pairs)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise ValueError(f"named_parameters has these names more than once: {repeated}.")
    named = {parameter for _, parameter in pairs}
    if unnamed := [list(one.shape) for one in parameters_of(optimizer) if one not in named]:
        raise ValueError(
            f"named_parameters lacks {len(unnamed)} of the optimizer's parameters, such as one "
            f"of shape {unnamed[0]}."
        )
