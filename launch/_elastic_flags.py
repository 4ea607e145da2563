"""Horovod's flags for elastic jobs."""

from adaptrain.launch._flag import Flag
from adaptrain.launch._flag_kinds import COUNT, PATH, RANKS, SECONDS

ELASTIC = (
    Flag(
        "--min-num-proc --min-np",
        RANKS,
        "The fewest ranks that go on. Without --carry-on, it makes the job elastic.",
    ),
    Flag("--max-num-proc --max-np", RANKS, "The most ranks of an elastic job."),
    Flag(
        "--host-discovery-script",
        PATH,
        "A command that prints the hosts, each second. It makes the job elastic.",
    ),
    Flag("--slots-per-host", RANKS, "The slots of a host for which that command gives none."),
    Flag(
        "--elastic-timeout",
        SECONDS,
        "How long to wait for -np slots at the start, and for --min-np ranks later.",
        sets="HOROVOD_ELASTIC_TIMEOUT",
        outranks="ADAPTRAIN_ELASTIC_TIMEOUT_SECONDS",
    ),
    Flag("--reset-limit", COUNT, "How often an elastic job may regroup."),
    Flag(
        "--blacklist-cooldown-range",
        SECONDS,
        "The least and the most time before a failed worker's slot is used again.",
        nargs=2,
    ),
)
