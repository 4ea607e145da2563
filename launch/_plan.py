"""From the flags that were given to the job that they describe."""

import dataclasses
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import click

from adaptrain._bootstrap.addresses import Endpoint, listen_on_tcp
from adaptrain._membership.rules import Rules
from adaptrain._settings import Settings
from adaptrain.launch._config_file import add_config
from adaptrain.launch._console import OutputStyle
from adaptrain.launch._environment import job_environment
from adaptrain.launch._find_mpi import Mpi, MpiUnavailable, find_mpi
from adaptrain.launch._flags import INERT, among, flag_variables
from adaptrain.launch._hosts import Host, Placement, place_ranks, read_hosts
from adaptrain.launch._mpirun import MpirunStarter
from adaptrain.launch._ssh import SshStarter, ssh_options
from adaptrain.launch._starter import Starter
from adaptrain.launch._tolerance import Tolerance, read_tolerance


@dataclasses.dataclass(frozen=True)
class Plan:
    command: list[str]
    environment: dict[str, str]
    # Of an elastic job: every slot on a fixed list of hosts, or none if a script lists them.
    placements: Sequence[Placement]
    starter: Starter
    settings: Settings
    style: OutputStyle
    verbose: bool
    # Whether a host that lacks the launcher's working directory fails the job.
    needs_directory: bool = True
    bind_to_numa: bool = False
    tolerance: Tolerance | None = None

    @property
    def mode(self) -> str:
        return self.tolerance.mode if self.tolerance else "fixed"

    @property
    def size(self) -> int:
        """The most ranks that the job may have."""
        return self.tolerance.max_size if self.tolerance else self.placements[-1].ranks.stop

    @property
    def interfaces(self) -> Sequence[str]:
        return self.settings.interfaces

    @property
    def start_timeout_seconds(self) -> float:
        return self.settings.start_timeout_seconds

    def rules(self, first_size: int) -> Rules:
        tolerance = self.tolerance
        return Rules(
            self.mode,
            first_size,
            min_size=tolerance.min_size if tolerance else first_size,
            # Even a job of one rank needs two while its state moves to another host.
            max_size=max(self.size, 2) if self.mode == "elastic" else self.size,
            failure_timeout=self.settings.failure_timeout_seconds,
            start_timeout=self.settings.start_timeout_seconds,
            elastic_timeout=self.settings.elastic_timeout_seconds,
            reset_limit=tolerance.reset_limit if tolerance else None,
        )

    def listen(self) -> tuple[socket.socket, Endpoint]:
        """A socket that the job's hosts can reach, and how they do."""
        stays_here = bool(self.placements) and all(one.is_local for one in self.placements)
        listener = listen_on_tcp(loopback_only=stays_here)
        try:
            endpoint = Endpoint.of(listener, self.interfaces)
        except ConnectionError as error:
            listener.close()
            raise ValueError(str(error)) from None
        if stays_here:
            endpoint = dataclasses.replace(endpoint, addresses={"127.0.0.1": "lo"})
        return listener, endpoint


def given_flags(context: click.Context) -> dict[str, Any]:
    """The values that the command line or the config file has, by their flags' names."""
    given = {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
    }
    file = given.pop("config_file", None)
    return add_config(given, file) if file else given


def make_plan(given: Mapping[str, Any], *, tags_by_default: bool) -> Plan:
    """Raises ValueError or MpiUnavailable, with the cause."""
    hosts = read_hosts(given.get("hosts"), given.get("hostfile"))
    tolerance = read_tolerance(given, hosts)
    environment = job_environment(
        flag_variables(given) | (tolerance.variables if tolerance else {})
    )
    settings = Settings.from_environment(environment)
    placements = _place_slots(tolerance) if tolerance else _place(hosts, given.get("num_proc"))
    _mention_inert_flags(given)
    login = ssh_options(given.get("ssh_port"), given.get("ssh_identity_file"))
    starter: Starter = SshStarter(placements, login)
    if not tolerance and (library := _choose_mpi(given)):
        words = [*given.get("binding_args", []), *given.get("mpi_args", [])]
        starter = MpirunStarter(library, placements, login, settings.interfaces, words)
    elif unused := [name for name in ("binding_args", "mpi_args") if given.get(name)]:
        flags = " and ".join(f"--{name.replace('_', '-')}" for name in unused)
        _say(f"this job uses no MPI, so it ignores {flags}.")
    style = OutputStyle(
        tags=given.get("tag_output", tags_by_default),
        timestamps=given.get("prefix_output_with_timestamp", False),
        folder=given.get("output_filename"),
    )
    return Plan(
        list(given["command"]),
        environment,
        placements,
        starter,
        settings,
        style,
        given.get("verbose", False),
        bind_to_numa=given.get("bind_to_numa", False),
        tolerance=tolerance,
    )


def _say(text: str) -> None:
    click.echo(f"adaptrun: {text}", err=True)


def _mention_inert_flags(given: Mapping[str, Any]) -> None:
    if given.get("jsrun"):
        _say("--jsrun has no effect: ranks start by mpirun or ssh, on the hosts that you list.")
    if given.get("verbose") and (inert := among(INERT, given)):
        _say(f"these options have no effect: {', '.join(inert)}")


def _place(hosts: Sequence[Host] | None, size: int | None) -> list[Placement]:
    if hosts is None:
        if size is None:
            raise ValueError("Say how many ranks to start, as in `-np 2`.")
        hosts = [Host("localhost", size)]
    return place_ranks(hosts, size or sum(host.slots for host in hosts))


def _place_slots(tolerance: Tolerance) -> list[Placement]:
    if tolerance.script:
        return []
    slots = sum(host.slots for host in tolerance.hosts) if tolerance.mode == "elastic" else 0
    return place_ranks(tolerance.hosts, max(slots, tolerance.start_size))


def _choose_mpi(given: Mapping[str, Any]) -> Mpi | None:
    if given.get("gloo"):
        if given.get("mpi"):
            raise ValueError("--gloo uses no MPI, so it cannot go with --mpi.")
        return None
    try:
        return find_mpi()
    except MpiUnavailable as reason:
        if given.get("mpi") or given.get("mpi_args"):
            raise MpiUnavailable(f"The job cannot use MPI: {reason}") from None
        if given.get("verbose"):
            _say(f"using no MPI: {reason}")
        return None
