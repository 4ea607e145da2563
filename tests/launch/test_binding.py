"""--bind-to-numa, on made-up trees. The jobs use this machine's real CPUs."""

import errno
import os

import pytest

from adaptrain._hardware.sysfs import spell_cpus
from adaptrain.launch._binding import ROOT_VARIABLE, Binder, CannotBind, choose_node
from support.servers import Server

EVERY_CPU = set(range(256))
TWO_NODES = "node 0 0 0-3\nnode 1 1 4-7\n"
SHOW_CPUS = ["sh", "-c", "echo $RANK $(grep Cpus_allowed_list /proc/$$/status | cut -f2)"]


def seat(place, size, **more):
    return {"LOCAL_RANK": str(place), "LOCAL_WORLD_SIZE": str(size), **more}


def nodes(host, size, allowed=EVERY_CPU, **more):
    return [choose_node(host, seat(place, size, **more), allowed).number for place in range(size)]


@pytest.fixture
def cpus():
    allowed = sorted(os.sched_getaffinity(0))
    if len(allowed) < 2:
        pytest.skip("binding shows only with two CPUs or more")
    return allowed


def crossed_tree(root, cpus):
    """Two nodes of one CPU each, with the first GPU on the second node."""
    nodes = f"node 0 0 {cpus[0]}\nnode 1 1 {cpus[1]}\n"
    return Server(root, f"{nodes}bus 0000:00 1\n00:01.0 gpu\nbus 0000:80 0\n80:01.0 gpu").root


def test_each_rank_goes_to_the_node_of_its_visible_gpu(tmp_path):
    host = Server.named(tmp_path, "dgx-a100").host()

    assert nodes(host, 8) == [3, 3, 1, 1, 7, 7, 5, 5]
    assert nodes(host, 2, CUDA_VISIBLE_DEVICES="6,2") == [5, 1]
    assert nodes(host, 4, CUDA_VISIBLE_DEVICES="") == [0, 2, 4, 6]


def test_without_gpus_ranks_go_in_blocks_to_the_nodes_that_they_may_use(tmp_path):
    host = Server(tmp_path, f"{TWO_NODES}node 2 - -\nnode 8 2 8-11").host()

    assert nodes(host, 7) == [0, 0, 0, 1, 1, 8, 8]
    assert nodes(host, 4, allowed={3, 9}) == [0, 0, 8, 8]


@pytest.mark.parametrize(
    ("tree", "reason"),
    [
        ("", "/sys shows no NUMA node"),
        (f"{TWO_NODES}bus 0000:00 -1\n00:01.0 gpu", "does not say which NUMA node GPU0 is on"),
        (f"{TWO_NODES}bus 0000:00 1\n00:01.0 gpu", r"GPU0 is on NUMA node 1, .* may use \(0-1\)"),
        (f"{TWO_NODES}bus 0000:00 0\n00:01.0 gpu\n00:02.0 gpu model=B", "CUDA_DEVICE_ORDER"),
    ],
)
def test_the_reason_for_not_binding_is_given(tmp_path, tree, reason):
    with pytest.raises(CannotBind, match=reason):
        choose_node(Server(tmp_path, tree).host(), seat(0, 1), {0, 1})


def test_binding_stays_within_the_inherited_cpus_and_is_undone(tmp_path, cpus):
    Server(tmp_path, f"node 0 0 {cpus[0]},{cpus[-1] + 1}")

    with Binder({ROOT_VARIABLE: str(tmp_path)}).bound(seat(0, 1)) as report:
        assert os.sched_getaffinity(0) == {cpus[0]}

    assert report == {"bound": f"NUMA node 0, CPUs {cpus[0]}"}
    assert os.sched_getaffinity(0) == set(cpus)


def test_a_refusal_by_the_kernel_is_reported(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    Server(tmp_path, "node 0 0 0-4095")

    with Binder({ROOT_VARIABLE: str(tmp_path)}).bound(seat(0, 1)) as report:
        assert report["unbound"].endswith("Operation not permitted")


def test_ranks_start_bound_and_those_without_a_gpu_run_anyway(adaptrun, mode, cpus):
    adaptrun.environment.pop("CUDA_VISIBLE_DEVICES", None)
    adaptrun.environment[ROOT_VARIABLE] = str(crossed_tree(adaptrun.folder / "root", cpus))

    result = adaptrun.run(mode, "-np", "4", "--bind-to-numa", "--verbose", *SHOW_CPUS)

    lines, unbound = sorted(result.stdout.splitlines()), spell_cpus(cpus)
    assert lines == [f"0 {cpus[1]}", f"1 {cpus[0]}", f"2 {unbound}", f"3 {unbound}"]
    assert result.returncode == 0
    assert f"is bound to NUMA node 1, CPUs {cpus[1]}\n" in result.stderr
    assert result.stderr.count("unbound: local ranks from 2 on have no visible GPU") == 1


def test_each_host_binds_by_its_own_tree(adaptrun, cluster, mode, cpus):
    root = adaptrun.folder / "root"
    Server(root, f"node 0 0 {cpus[0]}\nnode 1 1 {cpus[1]}")
    other = crossed_tree(adaptrun.folder / "other", cpus)
    cluster(2, before=f"ssh host1 mount --bind {other} {root}")
    adaptrun.environment.pop("CUDA_VISIBLE_DEVICES", None)
    adaptrun.environment[ROOT_VARIABLE] = str(root)

    result = adaptrun.run(mode, "-H", "host0:2,host1:2", "--bind-to-numa", *SHOW_CPUS)

    expected = [f"{rank} {cpus[node]}" for rank, node in enumerate([0, 1, 1, 0])]
    # Open MPI races with its own ssh child, and says so when it loses.
    lines_of_stderr = result.stderr.splitlines()
    errors = "".join(line for line in lines_of_stderr if "setpgid" not in line)
    assert (sorted(result.stdout.splitlines()), errors) == (expected, "")
