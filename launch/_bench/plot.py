"""The pictures: bars of what was measured, and curves of what was simulated."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from adaptrain.launch._bench.results import CaseResult, Simulation
from adaptrain.launch._bench.units import readable_unit, three_digits

_COLUMNS = 3
_OWN_COLOUR, _PEER_COLOUR = "#2a7ab9", "#b4b9bf"
# Curves often coincide, so they differ in more than colour.
_CURVE_STYLES: dict[str, dict[str, Any]] = {
    "adaptrain": {"color": _OWN_COLOUR, "marker": "o", "linewidth": 2.5},
    "adaptrain-chain": {"color": "#d9822b", "marker": "x", "linestyle": ":"},
    "adaptrain-ring": {"color": "#555b61", "marker": "+", "linestyle": "--"},
}


def save_plot(results: Sequence[CaseResult], path: Path) -> bool:
    """A bar for each figure, and a tick for each sample. Returns whether there were any."""
    measured = [
        result
        for result in results
        # A share is the one figure of which more is better.
        if result.case.figure.unit != "share" and any(entry.samples for entry in result.entries)
    ]
    if not measured:
        return False
    columns = min(_COLUMNS, len(measured))
    rows = math.ceil(len(measured) / columns)
    figure = Figure(figsize=(5 * columns, 2.1 * rows + 0.3), layout="constrained")
    figure.suptitle("adaptrun bench: shorter is better", fontsize="medium")
    most_bars = max(len(result.entries) for result in measured)
    for index, result in enumerate(measured, start=1):
        axes = figure.add_subplot(rows, columns, index)
        _draw_case(axes, result)
        axes.set_ylim(most_bars - 0.5, -0.5)
    figure.savefig(path, dpi=110)
    return True


def save_curves(results: Sequence[CaseResult], path: Path) -> bool:
    """The simulated tail against the number of hosts. Returns whether there were curves."""
    curves = [one for one in results if len(one.case.simulated_hosts) > 1 and one.simulations]
    if not curves:
        return False
    (result,) = curves
    by_scenario: dict[str, list[Simulation]] = {}
    for simulation in result.simulations:
        by_scenario.setdefault(simulation.scenario, []).append(simulation)
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    setting = result.case.summary.removeprefix("simulated: ")
    figure.suptitle(f"Simulated, not measured: allreduce of {setting}", fontsize="medium")
    (panels,) = figure.subplots(1, len(by_scenario), sharey=True, squeeze=False)
    for axes, simulations in zip(panels, by_scenario.values(), strict=True):
        _draw_curves(axes, simulations)
    panels[0].set_ylim(bottom=0)
    panels[0].set_ylabel("simulated tail (ms)")
    panels[0].legend(frameon=False)
    figure.savefig(path, dpi=110)
    return True


def _draw_curves(axes: Axes, simulations: Sequence[Simulation]) -> None:
    hosts = [one.hosts for one in simulations]
    for name in simulations[0].seconds:
        tails = [one.seconds[name] * 1e3 for one in simulations]
        axes.plot(hosts, tails, label=name, **_CURVE_STYLES[name])
    axes.set_xscale("log", base=2)
    axes.set_xticks(hosts, [f"{count:,}" for count in hosts])
    axes.set_xlabel("hosts")
    axes.set_title(simulations[0].scenario.capitalize(), fontsize="medium", loc="left")
    axes.grid(axis="y", alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)


def _draw_case(axes: Axes, result: CaseResult) -> None:
    case = result.case
    entries = [entry for entry in result.entries if entry.samples]
    values = [entry.value or 0.0 for entry in entries]
    unit, size = readable_unit(case.figure.unit, min(values))
    labels = []
    for row, (entry, value) in enumerate(zip(entries, values, strict=True)):
        axes.barh(row, value / size, color=_PEER_COLOUR if entry.contender.is_peer else _OWN_COLOUR)
        samples = [sample / size for sample in entry.samples]
        axes.plot(samples, [row] * len(samples), "|", color="black", alpha=0.6)
        labels.append(f"{entry.contender.name}: {three_digits(value / size)}")
    axes.set_yticks(range(len(entries)), labels)
    axes.set_title(f"{case.name}\n{case.summary}", fontsize="small", loc="left")
    axes.set_xlabel(f"{case.statistic} {case.figure.value} ({unit})", fontsize="small")
    axes.spines[["top", "right"]].set_visible(False)
