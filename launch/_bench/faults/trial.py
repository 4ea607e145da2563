"""What one fault, or one stretch of steps, has shown."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Trial:
    sample: float
    # The median time of a step before the fault.
    usual_step_seconds: float | None = None
    # The rank that was struck.
    rank: int | None = None
    # Of a join's pause, the time that copying the state took.
    copy_seconds: float | None = None
    soak: dict[str, Any] = field(default_factory=dict)
