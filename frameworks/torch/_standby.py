"""Lets a rank with no batch take part in a round while it waits in a call of the program's.

In `if has_data: loss.backward()`, `allreduce(metric)`, `step()`, some ranks wait in backward() for
a round, and the others in the allreduce. So a rank that has waited for long in any call says so,
in a *roll call*. That ends only when all ranks have, and tells them whether one wants a round.
"""

import itertools
import math
import threading
import weakref

import numpy as np

import torch
from adaptrain import _native
from adaptrain._arrays import arrays
from adaptrain._collectives import poll, synchronize
from adaptrain._errors import HorovodInternalError
from adaptrain._process_sets import ProcessSet, engine_id, members, registered
from adaptrain._reduce_ops import Min
from adaptrain._runtime import is_initialized
from adaptrain.torch._roster import rounds_trained_here, wake_optimizers_of
from adaptrain.torch._rounds import Phase, Rounds

# In the engine's slices of 0.1 s.
_PATIENCE = 2


class _RollCall:
    def __init__(self) -> None:
        self._handle: int | None = None
        self._answered_in_wait = -1

    def advance(self, rounds: Rounds, wait: int) -> bool:
        """Returns whether all ranks are stuck, and one of them for want of this rank's vote."""
        is_same_wait = wait == self._answered_in_wait
        if self._handle is not None:
            try:
                if not poll(self._handle):
                    return False
                all_are_stuck, wanted_vote = synchronize(self._handle)
            except HorovodInternalError:  # The waiting call is about to fail as well.
                all_are_stuck = wanted_vote = False
            self._handle = None
            is_wanted = wanted_vote == rounds.votes and rounds.phase is Phase.ELSEWHERE
            if all_are_stuck and is_same_wait and is_wanted:
                return True
        # An answer can be old. Only two in a row from one wait show that ranks wait all at once.
        answer = (is_same_wait, rounds.votes if rounds.phase is Phase.ASKING else math.inf)
        self._answered_in_wait = wait
        self._handle = _post(np.array(answer, np.float64), rounds.process_set)
        return False


def _post(answer: object, process_set: ProcessSet) -> int:
    # As a standby call it is never reported as stalled: most waits end before all have answered.
    treatment = _native.Treatment(
        _native.ALLREDUCE, Min, 0, 1.0, 1.0, engine_id(process_set), standby=True
    )
    return int(arrays._submit(False, True, answer, "optimizer.roll_call", treatment, process_set))


_roll_calls: weakref.WeakKeyDictionary[Rounds, _RollCall] = weakref.WeakKeyDictionary()
_wait_numbers = itertools.count()
_this_thread = threading.local()


def _may_wait_for_outsiders(rounds: Rounds) -> bool:
    """Whether a call of this rank's can need a rank outside the set, and not every rank in it.

    Such a wait may end by itself, and this rank then goes on to a backward pass of its own.
    """
    ranks = set(rounds.ranks)
    own_sets = [set(members(one)) for one in list(registered.values()) if one.included()]
    return not all(one <= ranks or one >= ranks for one in own_sets)


def _while_waiting(slices: int) -> None:
    if slices == 1 or not hasattr(_this_thread, "wait"):
        _this_thread.wait = next(_wait_numbers)
    if slices < _PATIENCE or not is_initialized():
        return
    wait = _this_thread.wait
    # In the middle of its backward pass, this rank has half of its gradients.
    can_vote = torch._C._current_autograd_node() is None
    for rounds in rounds_trained_here():
        if rounds.phase is Phase.REDUCING or _may_wait_for_outsiders(rounds):
            continue
        if _roll_calls.setdefault(rounds, _RollCall()).advance(rounds, wait) and can_vote:
            wake_optimizers_of(rounds.process_set).help_out()


def stand_by_while_waiting() -> None:
    _native.while_waiting(_while_waiting)
