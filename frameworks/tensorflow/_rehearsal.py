"""Lets a newcomer run graphs and take training steps alone, until it joins an elastic job.

Programs often take a step before `elastic.run`, to build their optimizer. No other rank would
answer its calls. A newcomer that has traced its step by then also holds the others up for less.
"""

import atexit
import os

from adaptrain import _native, _runtime
from adaptrain._bootstrap import Wiring
from adaptrain._process_sets import registered
from adaptrain._regrouping import is_waiting

_alone: _native.Session | None = None


def prepare_gateway() -> None:
    """Gives the ops an engine of one rank, if this one has none yet. The job's will replace it."""
    global _alone
    if not is_waiting():
        return
    if _alone is None:
        wiring = Wiring(0, 1, [0], ["localhost"], 1, {}, None, {}, None, [None])
        _alone = _native.Session(wiring, _runtime.settings())
        atexit.register(_alone.destroy)
        os.register_at_fork(after_in_child=_alone.forget)
    for number in registered.keys() - {0}:
        _native.add_gateway_set(number, [0], _alone.declare_set(f"process set {number}", [0]))
