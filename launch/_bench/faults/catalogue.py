"""The fault cases. The command line gives their durations."""

from __future__ import annotations

from dataclasses import replace

from adaptrain.launch._bench.cases import Case, Event, Fault, Figure, Layout

_FIXED, _ELASTIC, _CARRY_ON = "adaptrain", "adaptrain-elastic", "adaptrain-carry-on"
_BOTH = (_ELASTIC, _CARRY_ON)


def _case(name: str, summary: str, figure: Figure, fault: Fault, *entrants: str) -> Case:
    return Case(
        f"fault/{name}", summary, figure, Layout.HOSTS, rounds=3, entrants=entrants, fault=fault
    )


_KILL, _KILL_FIRST = Fault(Event.KILL, ranks=(2,)), Fault(Event.KILL, ranks=(0,))
_FREEZE, _CUT = (Fault(one, ranks=(2, 0)) for one in (Event.FREEZE, Event.CUT))

FAULT_CASES = (
    _case("kill", "SIGKILL to rank 2", Figure.RECOVERY, _KILL, *_BOTH, "torchrun"),
    _case("kill-rank-0", "SIGKILL to rank 0", Figure.RECOVERY, _KILL_FIRST, *_BOTH),
    _case("freeze", "SIGSTOP to ranks 2 and 0 in turn", Figure.RECOVERY, _FREEZE, *_BOTH),
    _case("cut", "the link of ranks 2 and 0 is cut in turn", Figure.RECOVERY, _CUT, *_BOTH),
    _case("freeze-fixed", "fault/freeze with neither mode", Figure.ENDING, _FREEZE, _FIXED),
    _case("cut-fixed", "fault/cut with neither mode", Figure.ENDING, _CUT, _FIXED),
    _case("join", "a fourth host joins three", Figure.PAUSE, Fault(), _ELASTIC),
    replace(
        _case("none", "what each mode costs without faults", Figure.STEP, Fault(), _FIXED, *_BOTH),
        rounds=9,
        lead_in=3,
        calls=25,
        baseline=_FIXED,
    ),
    replace(
        _case(
            "soak",
            "only by name: a kill and a replacement at every interval",
            Figure.SHARE,
            Fault(Event.KILL),
            _ELASTIC,
        ),
        rounds=1,
        only_by_name=True,
    ),
)
