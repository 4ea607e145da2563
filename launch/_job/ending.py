"""Why a job ends, and the stages in which its processes do."""

import signal
from dataclasses import dataclass

from adaptrain.launch import _processes
from adaptrain.launch._job.supervisors import Supervisors
from adaptrain.launch._job.tasks import wait_for_all

STAGE_SECONDS = 1.0
# For a supervisor that is thought to be out of reach to show that it is not.
_LAST_CHANCE_SECONDS = 0.2


@dataclass(frozen=True)
class Ending:
    status: int
    message: str = ""
    stop_signal: int = signal.SIGTERM
    # How long ranks get between that signal and SIGKILL.
    grace_seconds: float = 0.5
    # How long they are left alone before that signal, to report the failure themselves.
    respite_seconds: float = 0.0
    # How long each later stage may take.
    stage_seconds: float = STAGE_SECONDS
    # Whether mpirun or ssh may know more. Otherwise they only complain about the shutdown.
    carriers_explain: bool = False


async def stop_supervisors(supervisors: Supervisors, ending: Ending) -> bool:
    """Whether they all answered. After a success, those that are only flushing are left to it."""
    if ending.status:
        if ending.respite_seconds:
            await wait_for_all((one.gone for one in supervisors.present()), ending.respite_seconds)
        for supervisor in supervisors.present():
            supervisor.tell({"stop": ending.stop_signal, "grace": ending.grace_seconds})
        seconds = ending.grace_seconds + ending.stage_seconds
        await wait_for_all((one.gone for one in supervisors.present()), seconds)
        silent = [one for one in supervisors.present() if not one.gone.done()]
    else:
        doubtful = [one for one in supervisors.present() if not one.has_reported_exit]
        await wait_for_all((one.gone for one in doubtful), _LAST_CHANCE_SECONDS)
        silent = [one for one in doubtful if not (one.has_reported_exit or one.gone.done())]
    for supervisor in silent:
        supervisor.abandon()
    return not silent


async def stop_descendants(children: _processes.Children, ending: Ending) -> None:
    _processes.signal_descendants(signal.SIGTERM)
    await children.wait(ending.stage_seconds)
    _processes.kill_descendants()
