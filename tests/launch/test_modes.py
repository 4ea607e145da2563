"""Which flags make a job elastic or let it carry on, and which contradict each other."""

from pathlib import Path

import click
import pytest

from adaptrain._settings import Settings
from adaptrain.launch._hosts import Host
from adaptrain.launch._ssh import SshStarter

SCRIPT = "--host-discovery-script ./hosts.sh"


@pytest.mark.parametrize(
    ("flags", "mode", "sizes"),
    [
        ("-np 3 --min-np 2", "elastic", (2, 3, 3)),
        ("-np 3 --min-num-proc 2 --max-num-proc 5 -H me@a:8", "elastic", (2, 3, 5)),
        ("--min-np 2 -H me@a:2,me@b:2", "elastic", (2, 4, 4)),
        ("--min-np 2 --max-np 3 -H me@a:2,me@b:2", "elastic", (2, 3, 3)),
        (f"-np 3 {SCRIPT}", "elastic", (3, 3, 3)),
        (f"--min-np 2 --max-np 8 {SCRIPT}", "elastic", (2, 2, 8)),
        ("-np 3 --carry-on", "carry-on", (1, 3, 3)),
        ("--carry-on --min-np 2 -H me@a:4", "carry-on", (2, 4, 4)),
    ],
)
def test_flags_give_the_mode_and_the_sizes_and_never_mpi(plan, monkeypatch, flags, mode, sizes):
    monkeypatch.setenv("ADAPTRAIN_NEGOTIATION", "mpi")

    job = plan(f"{flags} true")

    assert job.mode == mode
    assert (job.tolerance.min_size, job.tolerance.start_size, job.tolerance.max_size) == sizes
    assert isinstance(job.starter, SshStarter)
    assert Settings.from_environment(job.environment).negotiation == "tcp"
    assert job.environment.get("HOROVOD_ELASTIC") == ("1" if mode == "elastic" else None)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("-np 2 --min-np 3 --max-np 2", "--min-np is 3, which is more than --max-np 2"),
        ("-np 2 --min-np 3", "--min-np is 3, which is more than -np 2"),
        ("--carry-on --min-np 3 -H me@a:2", "more than the hosts' 2 slots"),
        ("-np 4 --min-np 1 --max-np 3", "-np is 4, which is more than --max-np 3"),
        ("-np 4 --min-np 1 -H me@a:2", "the hosts have slots for 2"),
        ("--min-np 1", "Say how many ranks"),
        (SCRIPT, "Say how many ranks"),
        ("-np 2 --min-np 0", "'0', but must be a whole number of at least 1"),
        ("-np 2 --min-np 1 --mpi", "--mpi cannot go with an elastic job"),
        ("-np 2 --carry-on --mpi", "--mpi cannot go with --carry-on"),
        (f"-np 2 --carry-on {SCRIPT}", "cannot go with --host-discovery-script"),
        ("-np 2 --carry-on --max-np 3", "cannot go with --max-num-proc"),
        (f"-np 2 -H me@a:2 {SCRIPT}", "not with both"),
        ("-np 2 --max-np 3 --reset-limit 1", "Only an elastic job takes --max-num-proc, --reset"),
        ("-np 2 --min-np 1 --slots-per-host 2", "is for the hosts of --host-discovery-script"),
        ("-np 2 --min-np 1 --blacklist-cooldown-range 9 3", "'9 3', but must be two numbers"),
    ],
)
def test_contradictions_are_named(plan, flags, complaint):
    with pytest.raises((ValueError, click.UsageError), match=complaint):
        plan(f"{flags} true")


def test_the_config_file_has_the_same_keys(plan):
    Path("elastic.yaml").write_text(
        "num_proc: 2\nmin_np: 1\nmax-np: 4\nhost_discovery_script: cat my hosts\n"
        "slots_per_host: 2\nelastic_timeout: 7\nreset_limit: 0\nblacklist_cooldown_range: [1, 9]\n"
    )
    Path("short.yaml").write_text("min_np: 1\nblacklist_cooldown_range: 5")
    Path("on.yaml").write_text("carry_on: true")
    Path("off.yaml").write_text("carry_on: false")

    by_file = plan("--config-file elastic.yaml true")
    by_flags = plan(
        "-np 2 --min-np 1 --max-np 4 --host-discovery-script 'cat my hosts' --slots-per-host 2 "
        "--elastic-timeout 7 --reset-limit 0 --blacklist-cooldown-range 1 9 true"
    )

    assert by_file.tolerance == by_flags.tolerance
    assert (by_file.rules(2).elastic_timeout, by_file.rules(2).reset_limit) == (7, 0)
    assert plan("-np 1 --config-file on.yaml true").mode == "carry-on"
    assert plan("-np 1 --gloo --config-file off.yaml true").mode == "fixed"
    with pytest.raises(ValueError, match="'5', but must be two numbers"):
        plan("-np 1 --config-file short.yaml true")


def test_hosts_on_the_command_line_outrank_a_script_in_the_file(plan):
    Path("config.yaml").write_text("min_np: 1\nhost_discovery_script: ./hosts.sh")

    tolerance = plan("--config-file config.yaml -H me@a:2 true").tolerance

    assert (tolerance.script, tolerance.hosts) == (None, [Host("me@a", 2)])


@pytest.mark.parametrize(
    ("flags", "is_private"),
    [("", True), ("-H localhost:2,me@spare", False), (SCRIPT, False)],
)
def test_the_launcher_listens_beyond_this_machine_only_if_a_worker_may_need_it(
    plan, flags, is_private
):
    listener, _ = plan(f"-np 2 --min-np 1 {flags} true").listen()

    with listener:
        assert (listener.getsockname()[0] == "127.0.0.1") == is_private
