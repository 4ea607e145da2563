"""Jobs across the testbed's hosts."""

import json
import os

import pytest

REPORT_WIRING = "wiring = connect(); print(rank, socket.gethostname(), *wiring.host_of_rank)"


def test_arguments_environment_and_directory_reach_every_host(adaptrun, cluster, mode):
    cluster(2)
    words = [":", "-np", "3", "--help", "", "a b", "it's", '"$HOME"', "`id`;*", "a\nb", "é\udcff"]
    variables = {"ODD": "a 'b'\n$c;d", "LARGE": os.urandom(50_000).hex()}
    adaptrun.environment |= variables
    adaptrun.folder /= "it's a folder"
    adaptrun.folder.mkdir()
    command = adaptrun.script("""
        seen = [sys.argv[1:], os.getcwd(), {name: os.environ[name] for name in ("ODD", "LARGE")}]
        pathlib.Path(socket.gethostname()).write_text(json.dumps(seen))
    """)

    result = adaptrun.run(mode, "-H", "host0,host1", *command, *words)

    assert result.returncode == 0, result.stderr
    for host in ("host0", "host1"):
        seen = json.loads((adaptrun.folder / host).read_text())
        assert seen == [words, str(adaptrun.folder), variables]


def test_ranks_follow_the_host_file(adaptrun, cluster, mode):
    cluster(3)
    (adaptrun.folder / "hosts").write_text("host2 slots=3\nhost0\nhost1:4\n")

    result = adaptrun.run(mode, "-np", "5", "-hostfile", "hosts", *adaptrun.script(REPORT_WIRING))

    hosts = ["host2", "host2", "host2", "host0", "host1"]
    assert sorted(result.stdout.splitlines()) == [
        f"{rank} {host} 0 0 0 1 2" for rank, host in enumerate(hosts)
    ]


def test_port_and_key_reach_ssh(adaptrun, cluster, mode):
    cluster(2, before="REAL_SSH=$(command -v ssh); export REAL_SSH PATH=$PWD/spy:$PATH")
    spy = adaptrun.folder / "spy/ssh"
    spy.parent.mkdir()
    spy.write_text(f'#!/bin/sh\nprintf "<%s>" "$@" >{spy}.log; exec "$REAL_SSH" "$@"\n')
    spy.chmod(0o755)
    key = adaptrun.folder / "my key"
    key.touch()

    result = adaptrun.run(mode, "-H", "root@host1", "-p", "2222", "-i", "my key", "hostname")

    assert result.stdout == "host1\n"
    assert f"<-p><2222><-i><{key}>" in spy.with_suffix(".log").read_text()


@pytest.mark.usefixtures("untuned_mpi")
def test_a_remote_death_is_named_and_leaves_no_shared_memory(adaptrun, cluster, mode):
    cluster(2, after="ls /dev/shm; ssh host1 ls /dev/shm")
    command = adaptrun.script("connect(); os._exit(7) if rank == 3 else time.sleep(600)")

    result = adaptrun.run(mode, "-H", "host0:2,host1:2", *command)

    assert (result.returncode, result.stdout) == (7, "")
    assert result.stderr.endswith("adaptrun: rank 3 on host1 exited with status 7.\n")


def test_an_unknown_host_fails_without_waiting_for_the_timeout(adaptrun, cluster, mode):
    cluster(1)

    result = adaptrun.run(mode, "-H", "host0,host7", "true")

    assert result.returncode != 0
    assert "Could not resolve hostname host7" in result.stderr


@pytest.mark.parametrize("flags", [[], ["--network-interfaces", "eth0,ens5"]], ids=["all", "named"])
@pytest.mark.usefixtures("untuned_mpi")
def test_bridges_and_unlike_interface_names_are_no_obstacle(adaptrun, cluster, mode, flags):
    cluster(
        2,
        before="""
        for host in host0 host1; do
            ssh $host 'ip link add docker0 up type veth peer name far; ip link set far up
                       ip address add 172.17.0.1/16 dev docker0'
        done
        ssh host1 'ip link set eth0 down; ip link set eth0 name ens5; ip link set ens5 up'
        """,
    )

    result = adaptrun.run(mode, *flags, "-H", "host1,host0", *adaptrun.script(REPORT_WIRING))

    assert sorted(result.stdout.splitlines()) == ["0 host1 0 1", "1 host0 0 1"], result.stderr


def test_an_address_that_never_answers_is_passed_over(adaptrun, cluster):
    # 10.1.0.1 sorts first, and host1 sends its packets to a card that does not exist.
    cluster(
        2,
        before="""
        ip address add 10.1.0.1/24 dev eth0
        ssh host1 'ip route add 10.1.0.0/24 dev eth0
                   ip neighbour add 10.1.0.1 lladdr 02:00:00:00:00:01 dev eth0'
        """,
    )
    command = adaptrun.script("""
        for control, _ in connect().remote_sockets.values():
            rank == 1 and print(control.getpeername()[0])
    """)

    assert adaptrun.run("--gloo", "-H", "host0,host1", *command).stdout == "10.77.0.1\n"


def test_hosts_that_cannot_reach_each_other_list_what_they_tried(adaptrun, cluster):
    cluster(
        3,
        before="""
        for host in host1 host2; do
            ssh $host 'ip link add docker0 up type veth peer name far; ip link set far up
                       ip address add 172.17.0.1/16 dev docker0'
        done
        ssh host2 ip route add unreachable 10.77.0.2
        """,
    )

    result = adaptrun.run("--gloo", "-H", "host1,host2", *adaptrun.script("connect()"))

    assert result.returncode == 1
    assert "rank 1 on host2: cannot reach rank 0 on host1" in result.stderr
    assert "eth0 10.77.0.2 (No route to host)" in result.stderr
    assert "docker0 172.17.0.1 (also an address of this host)" in result.stderr


def test_a_host_without_a_route_to_the_launcher_says_so(adaptrun, cluster):
    cluster(2, before="ssh host1 ip route add unreachable 10.77.0.1")

    result = adaptrun.run("--gloo", "-H", "host1", "true")

    assert result.returncode == 1
    assert "host1 cannot reach the launcher" in result.stderr
    assert "eth0 10.77.0.1 (No route to host)" in result.stderr
