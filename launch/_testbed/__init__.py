"""A throw-away cluster of network namespaces on this machine, for benchmarks and tests.

Each host (``host0``, ``host1``, ...) has its own name, its own ``/dev/shm``, and an ``eth0``
limited to a given rate in each direction. The hosts share the cores, the files and the clocks.
``ssh HOST COMMAND`` runs on that host with a clean environment, as real ssh does, and
``ssh switch COMMAND`` runs where the bridge ``br0`` and its ports ``p0``, ``p1``, ... live. No
route leaves the cluster. ``TMPDIR`` is the cluster's own, so several clusters can run at once.
Unlike real ssh, this one does not use the links, and so reaches a host that is cut off.

With several racks, each has a bridge (``br0``, ``br1``, ...) and a limited link (``uplink0``, ...)
to one that joins them. Hosts are dealt to the racks in turn, so that a ring in their own order
crosses between racks at every hop.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

INTERFACE = "eth0"
# Exists only within a cluster.
TOOLS = "/run/testbed/bin"

_MAX_HOSTS = 254  # They share one /24 subnet.
_PACKAGE_OF_TOOL = {
    "bash": "bash",
    "bridge": "iproute2",
    "ip": "iproute2",
    "tc": "iproute2",
    "unshare": "util-linux",
    "nsenter": "util-linux",
}
_UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_BITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9}
# Of the bytes of a full frame, which the limit counts, those that are TCP's payload.
_PAYLOAD_SHARE = 1448 / 1514


def testbed_command(
    hosts: int,
    rate: str = "1gbit",  # noqa: PT028
    *,
    host_rates: Mapping[int, str] | None = None,  # noqa: PT028
    racks: int = 1,  # noqa: PT028
    rack_rate: str | None = None,  # noqa: PT028
) -> list[str]:
    """The prefix that makes a command run on ``host0`` of a new cluster.

    ``rate`` is that of every link for which ``host_rates`` or ``rack_rate`` gives no other.

    Every process in the cluster ends with the command. To end it sooner, send SIGKILL to the
    process that was started: ``unshare`` ignores SIGTERM while it waits.
    """
    if not 1 <= hosts <= _MAX_HOSTS:
        raise ValueError(f"The testbed has 1 to {_MAX_HOSTS} hosts, not {hosts}.")
    if not 1 <= racks <= hosts:
        raise ValueError(f"{hosts} hosts can fill 1 to {hosts} racks, not {racks}.")
    if rack_rate is not None and racks == 1:
        raise ValueError("A rate between racks needs at least two racks.")
    rates = dict.fromkeys(range(hosts), rate)
    for host, own in (host_rates or {}).items():
        if host not in rates:
            raise ValueError(f"Host {host} has a rate, but the hosts are 0 to {hosts - 1}.")
        rates[host] = own
    rack_rate = rate if rack_rate is None else rack_rate
    for one in (rack_rate, *rates.values()):
        _bytes_per_second(one)
    script = str(Path(__file__).with_name("cluster.sh"))
    return [*_UNSHARE, "bash", script, ",".join(rates.values()), str(racks), rack_rate]


# pytest would otherwise collect it, by its name, from every test module that imports it.
testbed_command.__test__ = False  # type: ignore[attr-defined]


@functools.cache
def unavailable_reason() -> str | None:
    """Why the testbed cannot run on this machine, or None if it can."""
    if sys.platform != "linux":
        return "the testbed needs Linux network namespaces"
    if os.geteuid() != 0:
        return "the testbed needs root"
    for tool, package in _PACKAGE_OF_TOOL.items():
        if shutil.which(tool) is None:
            return f"the testbed needs `{tool}`: install {package}"
    try:
        trial = subprocess.run(
            [*testbed_command(1), "true"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=30,
        )
    except subprocess.TimeoutExpired as expired:
        return f"a one-host testbed did not come up within {expired.timeout:.0f} s"
    if trial.returncode != 0:
        complaint = " ".join(trial.stderr.split()) or f"exit status {trial.returncode}"
        return f"the kernel refused the testbed's namespaces or links ({complaint})"
    return None


def sent_bytes() -> int:
    """How many bytes the calling testbed host has sent on its link, headers included."""
    # /proc/net follows the reader's network namespace; /sys/class/net follows whoever mounted it.
    for line in Path("/proc/net/dev").read_text().splitlines():
        name, _, counters = line.partition(":")
        if name.strip() == INTERFACE:
            return int(counters.split()[8])
    raise RuntimeError(f"This host has no {INTERFACE}. Run the command under testbed_command().")


def set_host_rate(host: int, rate: str) -> None:
    """Changes the rate of a host's link, from any host of the cluster. Connections stay open."""
    _bytes_per_second(rate)
    _run_tool((), f"set the rate of host{host}", "set-rate", host, rate)


def set_host_link(host: int, up: bool, *, entrance: Sequence[str] = ()) -> None:
    """Cuts or restores a host's link. Packets vanish, and no connection is reset.

    It works from any host of the cluster, or from outside with a ``Cluster``'s ``entrance``.
    """
    _run_tool(entrance, f"set the link of host{host}", "set-link", host, "up" if up else "down")


def set_paths_between(
    side: Iterable[int], other_side: Iterable[int], up: bool, *, entrance: Sequence[str] = ()
) -> None:
    """Like ``set_host_link``, but only for packets from one of these sides to the other."""
    pairs = list(itertools.product(side, other_side))
    if both := sorted({one for one, other in pairs if one == other}):
        raise ValueError(f"Host {both[0]} cannot be on both sides.")
    for one, other in pairs:
        purpose = f"set the path between host{one} and host{other}"
        _run_tool(entrance, purpose, "set-path", one, other, "up" if up else "down")


def _run_tool(entrance: Sequence[str], purpose: str, tool: str, *arguments: object) -> None:
    if not entrance and not os.path.exists(TOOLS):
        raise RuntimeError("This is no testbed host. Run the command under testbed_command().")
    command = [*entrance, f"{TOOLS}/{tool}", *map(str, arguments)]
    outcome = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if outcome.returncode != 0:
        raise RuntimeError(f"Cannot {purpose}: {' '.join(outcome.stderr.split())}")


def payload_rate(rate: str) -> float:
    """The bytes a second that TCP can carry on a link of this rate."""
    return _bytes_per_second(rate) * _PAYLOAD_SHARE


def _bytes_per_second(rate: str) -> float:
    parts = re.fullmatch(r"(\d+(?:\.\d+)?)([kmg]?)bit", rate)
    if not parts or not float(parts[1]):
        raise ValueError(f"The link rate is {rate!r}, but must look like 250mbit or 1gbit.")
    return float(parts[1]) * _BITS[parts[2]] / 8
