"""The cluster of network namespaces behaves like separate hosts, and leaves nothing behind."""

import contextlib
import json
import os
import shlex
import subprocess
import sys

import psutil
import pytest

from adaptrain.launch._testbed import (
    payload_rate,
    set_host_link,
    set_host_rate,
    set_paths_between,
    testbed_command,
    unavailable_reason,
)
from adaptrain.launch._testbed.cluster import Cluster

pytestmark = pytest.mark.timeout(60)
needs_testbed = pytest.mark.skipif(bool(unavailable_reason()), reason=str(unavailable_reason()))


def on_testbed(script, hosts=2, **shape):
    command = [*testbed_command(hosts, **shape), "bash", "-ec", script]
    return subprocess.run(command, capture_output=True, text=True, timeout=30)


@pytest.mark.parametrize(
    ("hosts", "shape", "complaint"),
    [
        (0, {}, "not 0"),
        (255, {}, "not 255"),
        (2, {"rate": "fast"}, "'fast'"),
        (2, {"host_rates": {1: "0mbit"}}, "'0mbit'"),
        (2, {"host_rates": {2: "1mbit"}}, "Host 2 has a rate"),
        (2, {"racks": 3}, "racks, not 3"),
        (2, {"rack_rate": "1mbit"}, "at least two racks"),
        (2, {"racks": 2, "rack_rate": "slow"}, "'slow'"),
    ],
)
def test_a_bad_shape_is_refused(hosts, shape, complaint):
    with pytest.raises(ValueError, match=complaint):
        testbed_command(hosts, **shape)


def test_links_cannot_be_changed_from_outside_a_cluster():
    with pytest.raises(RuntimeError, match="no testbed host"):
        set_host_rate(0, "1mbit")
    with pytest.raises(RuntimeError, match="no testbed host"):
        set_host_link(0, False)


def test_a_host_cannot_be_cut_from_itself():
    with pytest.raises(ValueError, match="Host 2 cannot be on both sides"):
        set_paths_between([1, 2], [2, 3], False)


def test_the_payload_rate_leaves_out_the_headers():
    assert payload_rate("1.514gbit") == pytest.approx(1448e6 / 8)


def test_without_root_the_reason_is_given(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert unavailable_reason.__wrapped__() == "the testbed needs root"


@needs_testbed
def test_each_host_has_its_own_name_and_shared_memory():
    outcome = on_testbed("touch /dev/shm/mine; hostname; ssh host1 'hostname; ls /dev/shm'")
    assert outcome.stdout.split() == ["host0", "host1"]


@needs_testbed
def test_ssh_takes_options_drops_the_environment_and_returns_the_status():
    outcome = on_testbed("MINE=1 ssh -x -o BatchMode=yes me@host1 'echo ${MINE:-none}; exit 7'")
    assert (outcome.stdout, outcome.returncode) == ("none\n", 7)


@needs_testbed
def test_ssh_to_an_unknown_host_fails_as_ssh_does():
    outcome = on_testbed("ssh host2 true")
    assert outcome.returncode == 255
    assert "Could not resolve hostname host2" in outcome.stderr


@needs_testbed
def test_links_are_limited_in_both_directions_and_no_route_leaves():
    outcome = on_testbed(
        "ssh host1 tc -j qdisc show dev eth0; ssh switch tc -j qdisc show dev p1; ip -j route",
        rate="80mbit",
    )
    outgoing, incoming, routes = map(json.loads, outcome.stdout.splitlines())
    assert outgoing[0]["options"]["rate"] == incoming[0]["options"]["rate"] == 10**7
    assert [route["dst"] for route in routes] == ["10.77.0.0/24"]


@needs_testbed
def test_a_host_counts_the_bytes_that_it_sends():
    script = (
        "import socket, subprocess\n"
        "from adaptrain.launch._testbed import sent_bytes\n"
        "listener = socket.create_server(('host0', 5000))\n"
        "reader = subprocess.Popen(['ssh', 'host1', 'wc -c </dev/tcp/host0/5000'])\n"
        "with listener.accept()[0] as connection: connection.sendall(bytes(10**6))\n"
        "reader.wait(); print(sent_bytes())"
    )
    outcome = on_testbed(shlex.join([sys.executable, "-c", script]))
    received, sent = map(int, outcome.stdout.split())
    assert received == 10**6
    assert 10**6 < sent < 1.2 * 10**6


@needs_testbed
def test_one_hosts_rate_can_differ_and_can_change_under_an_open_connection():
    script = """
import json, socket, subprocess
from adaptrain.launch._testbed import set_host_rate

def print_rates():
    ends = [end for n in (0, 1) for end in ((f"host{n}", "eth0"), ("switch", f"p{n}"))]
    shown = [subprocess.check_output(["ssh", at, "tc -j qdisc show dev", end]) for at, end in ends]
    print([json.loads(one)[0]["options"]["rate"] * 8 // 10**6 for one in shown], flush=True)

listener = socket.create_server(("host0", 5000))
reader = subprocess.Popen(["ssh", "host1", "wc -c </dev/tcp/host0/5000"])
with listener.accept()[0] as connection:
    print_rates()
    connection.sendall(bytes(10**5))
    set_host_rate(1, "40mbit")
    connection.sendall(bytes(10**5))
    print_rates()
reader.wait()
set_host_rate(2, "40mbit")
"""
    outcome = on_testbed(shlex.join([sys.executable, "-c", script]), host_rates={1: "80mbit"})
    before, after, received = map(json.loads, outcome.stdout.splitlines())
    assert (before, after, received) == ([1000, 1000, 80, 80], [1000, 1000, 40, 40], 2 * 10**5)
    assert "Cannot set the rate of host2" in outcome.stderr


@needs_testbed
def test_neighbouring_hosts_are_in_different_racks_and_only_their_bytes_take_the_uplinks():
    script = """
import socket, subprocess
listener = socket.create_server(("host0", 5000))
for host in ("host2", "host1"):
    reader = subprocess.Popen(["ssh", host, "cat >/dev/null </dev/tcp/host0/5000"])
    with listener.accept()[0] as connection:
        connection.sendall(bytes(10**6))
    reader.wait()
    subprocess.run(["ssh", "switch", "tc -s -j qdisc show"])
"""
    command = shlex.join([sys.executable, "-c", script])
    outcome = on_testbed(command, hosts=4, racks=2, rack_rate="400mbit")
    within, across = (
        {queue["dev"]: queue for queue in json.loads(line)} for line in outcome.stdout.splitlines()
    )
    for end in ("uplink0", "downlink0", "uplink1", "downlink1"):
        assert across[end]["options"]["rate"] == 5 * 10**7
        assert within[end]["bytes"] < 10**5
    assert within["p2"]["bytes"] > 10**6
    assert min(across[end]["bytes"] for end in ("uplink0", "downlink1", "p1")) > 10**6


@needs_testbed
def test_clusters_do_not_share_temporary_files():
    first = on_testbed('touch "$TMPDIR/mine"; ssh host1 \'ls "$TMPDIR"\'')
    second = on_testbed('ls "$TMPDIR"')
    assert (first.stdout, second.stdout, second.returncode) == ("mine\n", "", 0)


@needs_testbed
@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_every_process_ends_with_the_cluster(ending):
    script = "ssh host1 'setsid sleep 600 &'; echo up; read"
    command = [*testbed_command(2), "bash", "-c", script]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as cluster:
        assert cluster.stdout.readline() == b"up\n"
        family = cluster.children(recursive=True)
        if ending == "kill":
            cluster.kill()
            cluster.wait(10)
        else:
            cluster.stdin.close()
        # Each of them holds the pipe, so it ends only with the last.
        assert cluster.stdout.read() == b""

    assert len(family) >= 5
    _, survivors = psutil.wait_procs(family, timeout=5)
    assert not [one for one in survivors if one.status() != psutil.STATUS_ZOMBIE]


@needs_testbed
def test_a_cut_is_silent_spares_the_other_paths_and_can_be_mended():
    script = """
import select, socket, subprocess
from adaptrain.launch._testbed import set_host_link, set_paths_between

listener = socket.create_server(("host0", 5000))
echoes = []
for host in ("host1", "host2"):
    subprocess.Popen(["ssh", host, "cat <>/dev/tcp/host0/5000 >&0"])
    echoes.append(listener.accept()[0])
cut, spared = echoes

for switch in (lambda up: set_host_link(1, up), lambda up: set_paths_between([1], [0], up)):
    switch(False)
    cut.sendall(b"held")
    spared.sendall(b"passed")
    print(spared.recv(9).decode(), len(select.select([cut], [], [], 0.1)[0]))
    switch(True)
    print(cut.recv(9).decode())
set_host_link(3, False)
"""
    outcome = on_testbed(shlex.join([sys.executable, "-c", script]), hosts=3)
    assert outcome.stdout.split() == ["passed", "0", "held"] * 2
    assert "Cannot set the link of host3" in outcome.stderr


@needs_testbed
def test_a_cluster_is_steered_from_outside_and_takes_its_processes_along(tmp_path):
    script = 'echo $(hostname) $(ssh host0 hostname) $MINE "$(pwd -P)"; exec sleep 600'
    with contextlib.closing(Cluster(2)) as cluster:
        command = [*cluster.prefix(1, tmp_path), "sh", "-c", script]
        environment = {**os.environ, "MINE": "kept"}
        sleeper = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment)
        assert sleeper.stdout.readline() == f"host1 host0 kept {tmp_path}\n"
        set_host_link(1, False, entrance=cluster.entrance)
    assert sleeper.communicate(timeout=10)[0] == ""
    assert sleeper.returncode != 0
