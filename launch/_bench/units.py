"""Figures in units that people read."""

from adaptrain.launch._bench.cases import MIB


def readable_unit(unit: str, value: float) -> tuple[str, float]:
    """A unit that suits the value, and its size in ``unit``."""
    if unit == "bytes":
        return "MiB", MIB
    if unit == "share":
        return "%", 0.01
    if unit == "cores":
        return "% of a core", 0.01
    return ("ms", 1e-3) if value >= 1e-3 else ("us", 1e-6)


def three_digits(value: float) -> str:
    decimals = 0 if value >= 100 else 1 if value >= 10 else 2
    return f"{value:.{decimals}f}"


def format_figure(unit: str, value: float) -> str:
    name, size = readable_unit(unit, value)
    return f"{three_digits(value / size)} {name}"


def format_ratio(ratio: float) -> str:
    return f"{ratio:.2f}x" if ratio >= 0.1 else f"{ratio:.2g}x"
