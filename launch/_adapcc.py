"""AdapCC's launcher options, translated to a job of adaptrun's."""

import dataclasses
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import psutil

from adaptrain._planning.adapcc_options import IP_TABLE, Options
from adaptrain._planning.topology_files import save_ip_table
from adaptrain.launch._find_mpi import MpiUnavailable, _fits
from adaptrain.launch._flag_kinds import HOSTS
from adaptrain.launch._flags import FLAGS
from adaptrain.launch._job import launch
from adaptrain.launch._mpirun import MpirunStarter
from adaptrain.launch._plan import Plan, _say, given_flags, make_plan

_DEFAULT_SIZE = 4
_RDMA_DEVICES = Path("/sys/class/infiniband")

# init() is not misled by these, since it trusts the launcher's ticket first. The user's words reach
# the shell only as arguments.
_AS_OPEN_MPI = (
    'export OMPI_COMM_WORLD_RANK="$RANK" OMPI_COMM_WORLD_SIZE="$WORLD_SIZE" '
    'OMPI_COMM_WORLD_LOCAL_RANK="$LOCAL_RANK"; exec "$@"'
)


def _own(name: str, kind: Any, help: str, spelling: str = "", **more: Any) -> click.Option:
    """Its value is kept apart from those of adaptrun's flags."""
    if hasattr(Options, name):
        more |= {"default": getattr(Options, name), "show_default": True}
    return click.Option([spelling or f"--{name}", f"own_{name}"], type=kind, help=help, **more)


_POSITIVE = click.IntRange(min=1)
_OPTIONS = (
    _own("script", str, "The Python script that each rank runs.", "--exec-file", required=True),
    _own("num_proc", _POSITIVE, "How many ranks to start.  [default: 4]", "--num-process"),
    _own("hosts", HOSTS, "Hosts to fill, in order, as host:slots,...", "--ips"),
    _own("master", str, "Rank 0's address, for MASTER_ADDR."),
    _own("mpi_path", str, "mpirun, or the folder in which MPI is installed.", "--mpi-path"),
    _own(
        "net_device", str, "The interface to use, or an RDMA device that has one.", "--net-device"
    ),
    _own("port", click.IntRange(0, 65535), "Reaches the script as --port.", "--socket_port"),
    _own("entry_point", int, "-1 uses the strategy, 7 profiles, and 6 detects and profiles."),
    _own("strategy_file", str, "Read at entry point -1, and written at 6 and 7."),
    _own("logical_graph", str, "Read at entry point 7, and written at 6."),
    _own("parallel_degree", _POSITIVE, "The most trees in a synthesised strategy."),
    _own("profile_freq", _POSITIVE, "The steps between two measurements of the links."),
)


class _AdapccLauncher(click.Command):
    def is_meant_by(self, words: Sequence[str]) -> bool:
        """Whether --exec-file is among adaptrun's own options, and not its command's."""
        try:
            options, _, _ = self.make_parser(click.Context(self, **_PARSING)).parse_args([*words])
        except click.UsageError:
            return True  # Its message may then suggest any of AdapCC's options too.
        return isinstance(options.get("own_script"), str)

    def invoke(self, ctx: click.Context) -> None:
        # Until the job takes over, there is nothing to clean up.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        try:
            plan = translate(ctx)
            _write_ip_table(plan)
            launch(plan)
        except ValueError as error:
            raise click.UsageError(
                str(error).replace("-np asks", "--num-process asks"), ctx
            ) from None
        except MpiUnavailable as reason:
            raise click.ClickException(str(reason)) from None


_PARSING: dict[str, Any] = {"allow_interspersed_args": False, "help_option_names": ["-h", "--help"]}

ADAPCC = _AdapccLauncher(
    "adapcc",
    context_settings=_PARSING,
    params=[
        *_OPTIONS,
        *FLAGS,
        click.Argument(["own_extra"], nargs=-1, type=click.UNPROCESSED, metavar="[-- ARGUMENT...]"),
    ],
    help="Runs a script for AdapCC once for each rank. It takes adaptrun's options too, and "
    "passes any ARGUMENT on to the script.",
    no_args_is_help=True,
)


def translate(context: click.Context) -> Plan:
    own = {
        name.removeprefix("own_"): value
        for name, value in context.params.items()
        if name.startswith("own_")
    }
    given = given_flags(context)
    for name, spellings in (("num_proc", "--num-process or -np"), ("hosts", "--ips or -H")):
        if own[name] is not None:
            if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
                raise ValueError(f"Give {spellings}, and not both.")
            given[name] = own[name]
    given.setdefault("num_proc", _DEFAULT_SIZE)
    if own["net_device"] and (interfaces := _interfaces_of(own["net_device"])):
        given.setdefault("network_interfaces", interfaces)
    passed = [f"--{field.name}={own[field.name]}" for field in dataclasses.fields(Options)]
    script = [sys.executable, "--", os.path.expanduser(own["script"]), *passed, *own["extra"]]
    given["command"] = ["/bin/sh", "-c", _AS_OPEN_MPI, "sh", *script]
    plan = _plan_with_mpi(given, own["mpi_path"])
    if plan.mode == "elastic":
        raise ValueError("AdapCC's table of hosts is fixed, so --exec-file runs no elastic job.")
    return _with_master(plan, own["master"]) if own["master"] else plan


def _interfaces_of(devices: str) -> list[str]:
    found = []
    for device in devices.split(","):
        name = device.strip().partition(":")[0]
        links = psutil.net_if_stats()
        names = [name, *(path.name for path in (_RDMA_DEVICES / name / "device/net").glob("*"))]
        if usable := [one for one in names if one in links and links[one].isup]:
            found += usable
        else:
            _say(f"--net-device {device} has no interface that is up on this host, and is ignored.")
    return found


def _plan_with_mpi(given: dict[str, Any], mpi_path: str | None) -> Plan:
    if not mpi_path:
        return make_plan(given, tags_by_default=False)
    mpirun = None if given.get("gloo") else _find_mpirun(mpi_path)
    if mpirun:
        os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), os.path.dirname(mpirun)])
    plan = make_plan(given, tags_by_default=False)
    if not mpirun or not isinstance(plan.starter, MpirunStarter):
        _say("this job uses no MPI, so it ignores --mpi-path.")
        return plan
    mpi = dataclasses.replace(plan.starter.mpi, mpirun=mpirun)
    if not _fits(mpi):
        raise MpiUnavailable(
            f"{mpirun} does not belong to {mpi.vendor} {mpi.version}, which mpi4py loads. Leave "
            "out --mpi-path, or point MPI4PY_LIBMPI at its library."
        )
    return dataclasses.replace(plan, starter=dataclasses.replace(plan.starter, mpi=mpi))


def _find_mpirun(mpi_path: str) -> str:
    path = Path(os.path.expanduser(mpi_path)).absolute()
    for candidate in (path, path / "mpirun", path / "bin/mpirun"):
        if candidate.is_file() and os.access(candidate, os.X_OK):
            return str(candidate)
    raise ValueError(f"--mpi-path is {mpi_path!r}, but there is no mpirun there.")


def _address(host: str) -> str:
    return "127.0.0.1" if host == "localhost" else host.rpartition("@")[2]


def _with_master(plan: Plan, master: str) -> Plan:
    first, *others = (_address(one.host) for one in plan.placements)
    if master != first and master in others:
        raise ValueError(f"--master is {master}, but rank 0 runs on {first}, the first of --ips.")
    return dataclasses.replace(plan, environment={**plan.environment, "MASTER_ADDR": master})


def _write_ip_table(plan: Plan) -> None:
    try:
        save_ip_table(IP_TABLE, [_address(one.host) for one in plan.placements for _ in one.ranks])
    except OSError as error:
        _say(f"cannot write {IP_TABLE}, and goes on without it: {error.strerror}.")
