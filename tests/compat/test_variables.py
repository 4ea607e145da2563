"""Horovod's environment variables."""

import dataclasses
import re
from pathlib import Path

import pytest

from adaptrain._bootstrap.roster import Member, check_agreement
from adaptrain._settings import Settings

MANUAL = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()

EFFECTS = [
    ("AUTOTUNE=1 AUTOTUNE_LOG=Log.csv", {"autotune": True, "autotune_log": "Log.csv"}),
    ("AUTOTUNE_BAYES_OPT_MAX_SAMPLES=7", {"autotune_max_samples": 7}),
    ("AUTOTUNE_STEPS_PER_SAMPLE=4", {"autotune_steps_per_sample": 4}),
    ("AUTOTUNE_WARMUP_SAMPLES=0", {"autotune_warmup_samples": 0}),
    ("AUTOTUNE=anything AUTOTUNE_WARMUP_SAMPLES=-1 AUTOTUNE_STEPS_PER_SAMPLE=0", {}),
    ("CACHE_CAPACITY=0", {"cache_capacity": 0}),
    ("CACHE_CAPACITY=99999999", {"cache_capacity": 2**20}),
    ("CONTROLLER=GLOO", {"negotiation": "tcp"}),
    ("CONTROLLER=MPI", {}),
    ("DYNAMIC_PROCESS_SETS=1", {"dynamic_process_sets": True}),
    ("ELASTIC_TIMEOUT=90", {"elastic_timeout_seconds": 90}),
    ("ELASTIC_TIMEOUT=anything", {}),
    ("FUSION_THRESHOLD=33554432", {"fusion_mb": 32}),
    ("FUSION_THRESHOLD=1024", {"fusion_mb": 1 / 1024}),
    ("FUSION_THRESHOLD=0", {"fusion_mb": 0}),
    ("GLOO_IFACE=eth0,ib0", {"interfaces": ("eth0", "ib0")}),
    ("GLOO_TIMEOUT_SECONDS=120", {"failure_timeout_seconds": 120}),
    ("HOSTNAME=node7", {"hostname": "node7"}),
    ("LOG_HIDE_TIME=0", {"log_timestamps": True}),
    ("LOG_HIDE_TIME=1", {}),
    ("LOG_LEVEL=DEBUG", {"log_level": "debug"}),
    ("MPI_THREADS_DISABLE=1", {"mpi_threads": False}),
    ("STALL_CHECK_TIME_SECONDS=5 STALL_CHECK_DISABLE=0", {"stall_warning_seconds": 5}),
    ("STALL_CHECK_TIME_SECONDS=999999999999", {"stall_warning_seconds": 10**6}),
    ("STALL_SHUTDOWN_TIME_SECONDS=90", {"stall_shutdown_seconds": 90}),
    (
        "STALL_CHECK_DISABLE=1 STALL_CHECK_TIME_SECONDS=5 STALL_SHUTDOWN_TIME_SECONDS=9",
        {"stall_warning_seconds": 0},
    ),
    ("START_TIMEOUT=600", {"start_timeout_seconds": 600}),
    ("TIMELINE=Trace.json", {"timeline": "Trace.json"}),
    ("TIMELINE_MARK_CYCLES=1", {"timeline_mark_cycles": True}),
]


def environment(assignments):
    return dict(f"HOROVOD_{one}".split("=") for one in assignments.split())


@pytest.mark.parametrize(("assignments", "fields"), EFFECTS, ids=[one for one, _ in EFFECTS])
def test_a_variable_sets_its_twin_in_the_right_unit(assignments, fields):
    assert Settings.from_environment(environment(assignments)) == Settings(**fields)


def test_every_other_variable_is_accepted_and_the_manual_says_which_is_which(contract):
    effective = {name for assignments, _ in EFFECTS for name in environment(assignments)}
    inert = set(contract["environment"]) - effective
    twins, others = MANUAL.split("## Horovod's variables")[1].split("### Without effect")

    assert Settings.from_environment(dict.fromkeys(inert, "anything")) == Settings()
    assert set(re.findall(r"HOROVOD_\w+", twins)) == effective
    assert set(re.findall(r"HOROVOD_\w+", others)) == inert


def test_the_manual_has_every_setting():
    fields = [field.name for field in dataclasses.fields(Settings) if field.metadata]

    assert set(re.findall(r"^\| `ADAPTRAIN_(\w+)`", MANUAL, re.M)) == set(map(str.upper, fields))


@pytest.mark.parametrize(("own", "seconds"), [("7", 7), ("0", 0), ("", 5)])
def test_adaptrains_variable_wins_unless_it_is_empty(own, seconds):
    both = {"ADAPTRAIN_STALL_WARNING_SECONDS": own, "HOROVOD_STALL_CHECK_TIME_SECONDS": "5"}

    assert Settings.from_environment(both).stall_warning_seconds == seconds


@pytest.mark.parametrize(
    "assignment",
    [
        "FUSION_THRESHOLD=64MB",
        "FUSION_THRESHOLD=-1",
        "CACHE_CAPACITY=1.5",
        "CONTROLLER=nccl",
        "LOG_LEVEL=loud",
        "STALL_CHECK_DISABLE=maybe",
        "START_TIMEOUT=nan",
    ],
)
def test_a_bad_value_is_refused_under_the_name_that_was_set(assignment):
    name, value = assignment.split("=")

    with pytest.raises(ValueError, match=f"^HOROVOD_{name} is '{value}', but must be "):
        Settings.from_environment(environment(assignment))


def agree(*environments):
    settings = map(Settings.from_environment, environments)
    members = (Member.of_this_process(one, None, can_negotiate_over_mpi=False) for one in settings)
    check_agreement([dataclasses.asdict(member) for member in members])


def test_ranks_are_compared_by_value_and_a_difference_names_the_variable_that_was_set():
    agree({}, {"ADAPTRAIN_FUSION_MB": "64"}, environment("FUSION_THRESHOLD=67108864 TIMELINE=t"))

    with pytest.raises(ValueError, match=r"FUSION_MB \(set through HOROVOD_FUSION_THRESHOLD\) "):
        agree({}, environment("FUSION_THRESHOLD=0"))
