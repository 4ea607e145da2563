"""Starts a job without MPI: a supervisor for each placement, over ssh where the host is remote."""

import dataclasses
import shlex
from collections.abc import Sequence
from pathlib import Path

from adaptrain.launch._briefing import SUPERVISOR_COMMAND, Briefing, interpreter_environment
from adaptrain.launch._hosts import Placement
from adaptrain.launch._starter import Carrier


def ssh_options(port: int | None, identity_file: Path | None) -> list[str]:
    return [
        *(["-p", str(port)] if port else []),
        *(["-i", str(identity_file)] if identity_file else []),
    ]


@dataclasses.dataclass(frozen=True)
class SshStarter:
    placements: Sequence[Placement]
    ssh_options: Sequence[str]

    def carriers(self, briefing: Briefing, scratch: Path) -> list[Carrier]:
        return [self.carrier(placement, briefing) for placement in self.placements]

    def variables_for_interface(self, interface: str) -> dict[str, str]:
        return {}

    def describe_loss(self, lost: str, first_finished: str | None) -> str:
        return f"lost {lost}: the supervisor there was killed, or the host is out of reach."

    def carrier(self, placement: Placement, briefing: Briefing) -> Carrier:
        host, ranks = placement.host, placement.ranks
        briefing = dataclasses.replace(briefing, ranks=list(ranks))
        if placement.is_local:
            command = list(SUPERVISOR_COMMAND)
            return Carrier(f"the supervisor on {host}", ranks, command, briefing.as_variables())
        settings = (f"{name}={value}" for name, value in interpreter_environment().items())
        remote = shlex.join(["env", *settings, *SUPERVISOR_COMMAND])
        login = ["ssh", "-T", "-o", "BatchMode=yes", *self.ssh_options, host]
        return Carrier(
            f"ssh to {host}",
            ranks,
            [*login, remote],
            input=briefing.encode().encode(),
            advice=(
                f"`{shlex.join(['ssh', *self.ssh_options, host])}` must log in without a question, "
                f"and that host needs adaptrain in {SUPERVISOR_COMMAND[0]} and a route to this one."
            ),
        )
