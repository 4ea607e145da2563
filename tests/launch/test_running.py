"""What ranks are given, and how their output comes back."""

import json
import os
import select

import pytest


def test_more_ranks_than_cores_run_unbound(adaptrun, mode):
    cores = sorted(os.sched_getaffinity(0))
    size = min(len(cores) + 2, 12)
    command = adaptrun.script("""
        wiring = connect()
        assert wiring.rank == rank
        print(json.dumps([rank, wiring.size, bool(wiring.mpi), sorted(os.sched_getaffinity(0))]))
        assert "OMPI_MCA_mpi_yield_when_idle" not in os.environ
    """)
    adaptrun.environment.pop("OMPI_MCA_mpi_yield_when_idle", None)

    result = adaptrun.run(mode, "-np", str(size), *command)

    assert (result.returncode, result.stderr) == (0, "")
    assert sorted(map(json.loads, result.stdout.splitlines())) == [
        [rank, size, mode == "--mpi", cores] for rank in range(size)
    ]


@pytest.mark.usefixtures("untuned_mpi")
def test_mpi_is_the_default_and_every_slot_is_used(adaptrun, mpi):
    result = adaptrun.run("-H", "localhost:2,", *adaptrun.script("print(bool(connect().mpi))"))

    assert result.stdout == "True\nTrue\n"


def test_mpi_args_reach_mpirun_and_outrank_ours(adaptrun, mpi):
    words = "-bind-to none -map-by slot -x 'WORD=a b'" if mpi.is_open_mpi else "-genv WORD='a b'"
    adaptrun.environment["WORD"] = "from the launcher"

    result = adaptrun.run("-np", "1", "--mpi-args", words, "printenv", "WORD")

    assert result.stdout == "a b\n"


def test_mpirun_explains_bad_mpi_args(adaptrun, mpi):
    result = adaptrun.run("-np", "1", "--mpi-args=--no-such-option", "true")

    assert result.returncode != 0
    assert "no-such-option" in result.stderr
    assert "before rank 0 had started" in result.stderr


def test_only_rank_0_reads_standard_input(adaptrun, mode):
    command = adaptrun.script("print(rank, repr(sys.stdin.read()))")

    result = adaptrun.run(mode, "-np", "2", *command, stdin="typed")

    assert sorted(result.stdout.splitlines()) == ["0 'typed'", "1 ''"]


def test_a_progress_bar_shows_while_it_runs(adaptrun, mode):
    pytest.importorskip("tqdm", reason="tqdm is not installed")
    command = adaptrun.script("""
        import tqdm
        for _ in tqdm.trange(1):
            while not os.path.exists("seen"):
                time.sleep(0.02)
    """)

    process = adaptrun.start(mode, "-np", "1", *command)
    assert select.select([process.stderr], [], [], 60)[0]
    assert b"0/1" in os.read(process.stderr.fileno(), 4096)
    (adaptrun.folder / "seen").touch()

    assert adaptrun.finish(process).returncode == 0


def test_lines_arrive_whole_and_none_is_lost(adaptrun):
    command = adaptrun.script("""
        for _ in range(2000):
            sys.stdout.write(str(rank) * 999 + "\\n")
        sys.stderr.write("no newline" if rank == 0 else "")
    """)

    result = adaptrun.run("--gloo", "-np", "3", *command)

    assert sorted(result.stdout.splitlines()) == [d * 999 for d in "012" for _ in range(2000)]
    assert result.stderr == "no newline"


def test_a_closed_pipe_ends_the_job(adaptrun):
    process = adaptrun.start("--gloo", "-np", "2", "yes")
    assert process.stdout.readline()
    process.stdout.close()

    assert process.wait(60) == 141
    assert adaptrun.processes() == []


def test_the_secret_is_on_no_command_line(adaptrun, mode):
    command = adaptrun.script("""
        pathlib.Path("part").write_text(os.environ["_ADAPTRAIN_RENDEZVOUS"])
        os.rename("part", "ticket")
        time.sleep(600)
    """)

    adaptrun.start(mode, "-np", "1", *command)
    adaptrun.wait_for_files("ticket")

    secrets = {json.loads((adaptrun.folder / "ticket").read_text())["secret"]}
    processes = adaptrun.processes()
    secrets |= {one.environ().get("_ADAPTRAIN_BRIEFING_0") for one in processes} - {None}
    assert len(secrets) == 2
    for process in processes:
        assert not any(secret in " ".join(process.cmdline()) for secret in secrets)


def test_what_a_killed_mpirun_left_behind_does_not_stop_the_next(adaptrun, mpi, cluster):
    # Process ids start from 1 on the testbed, so one of these folders has mpirun's.
    litter = """
        for id in $(seq 400); do echo "$TMPDIR/ompi.$id"; done | xargs mkdir
        for folder in "$TMPDIR"/ompi.*; do : >"$folder/pmix.host0.tool.${folder##*.}"; done
    """
    cluster(1, before=litter)
    assert adaptrun.run("--mpi", "-np", "2", "true").returncode == 0
