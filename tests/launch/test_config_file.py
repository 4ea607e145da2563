import io
import re
from pathlib import Path

import pytest

from adaptrain.launch._config_file import add_config

TEXT = """\
controller: gloo
params:
  fusion_threshold_mb: 32
  hierarchical_allreduce: true
timeline:
  filename: my größe.json
logging:
  level: INFO
  hide_timestamp: true
"""
VALUES = {
    "gloo": True,
    "fusion_threshold_mb": 32,
    "hierarchical_allreduce": True,
    "timeline_filename": "my größe.json",
    "log_level": "INFO",
    "log_with_timestamp": False,
}


def read(content):
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    file.name = "config.yaml"
    return add_config({}, file)


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        TEXT.strip(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("  ", "\t"),
        TEXT.replace(": ", ":\t").replace("\n", "\t# why\n \t\n"),
        TEXT.replace(" ", "\u00a0"),
        TEXT.replace("true", "Yes").replace("INFO", "info").replace("gloo", "Gloo"),
        TEXT.replace("32", '"32.0"').replace("_", "-"),
        "# Größe\n".encode("latin-1") + TEXT.encode(),
        f"---\n{TEXT}autotune:\nstall_check:\n  enabled:\n---\n",
        """{"gloo": true, "fusion_threshold_mb": 32, "hierarchical_allreduce": true,
            "timeline_filename": "my größe.json", "log_level": "INFO", "log_hide_timestamp": 1}""",
    ],
)
def test_config_files_are_read_as_people_save_them(content):
    assert read(content) == VALUES


def test_every_section_of_horovods_means_its_flags(plan):
    Path("config.yaml").write_text("""
        controller: gloo
        params: {fusion_threshold_mb: 0, cycle_time_ms: 10, cache_capacity: 2048,
                 hierarchical_allreduce: true, hierarchical_allgather: false, torus_allreduce: on}
        autotune: {enabled: true, log_file: log.csv, warmup_samples: 5, steps_per_sample: 20,
                   bayes_opt_max_samples: 50, gaussian_process_noise: 0.9}
        timeline: {filename: t.json, mark_cycles: true}
        stall_check: {enabled: false, warning_time_seconds: 120, shutdown_time_seconds: 240}
        library_options: {mpi_threads_disable: true, num_nccl_streams: 2, thread_affinity: 1,
                          gloo_timeout_seconds: 60}
        logging: {level: INFO, with_timestamp: true}
    """)
    flags = """
        --gloo --fusion-threshold-mb 0 --cycle-time-ms 10 --cache-capacity 2048
        --hierarchical-allreduce --no-hierarchical-allgather --torus-allreduce
        --autotune --autotune-log-file log.csv --autotune-warmup-samples 5
        --autotune-steps-per-sample 20 --autotune-bayes-opt-max-samples 50
        --autotune-gaussian-process-noise 0.9 --timeline-filename t.json --timeline-mark-cycles
        --no-stall-check --stall-check-warning-time-seconds 120
        --stall-check-shutdown-time-seconds 240 --mpi-threads-disable --num-nccl-streams 2
        --thread-affinity 1 --gloo-timeout-seconds 60 --log-level INFO --log-with-timestamp
    """

    assert plan("-np 2 --config-file config.yaml true") == plan(f"-np 2 {flags} true")


def test_flags_outrank_the_file_wherever_they_stand(plan):
    Path("config.yaml").write_text(TEXT.replace("gloo", "mpi") + "hostfile: missing\nnp: 2\n")
    flags = "--fusion-threshold-mb 0 --no-hierarchical-allreduce --log-with-timestamp"

    job = plan(f"{flags} --config-file config.yaml --gloo -H me@a:4 true")

    assert [(one.host, len(one.ranks)) for one in job.placements] == [("me@a", 2)]
    names = ["FUSION_THRESHOLD", "HIERARCHICAL_ALLREDUCE", "LOG_HIDE_TIME", "CONTROLLER"]
    assert [job.environment[f"HOROVOD_{name}"] for name in names] == ["0", "0", "0", "gloo"]
    assert job.environment["HOROVOD_LOG_LEVEL"] == "INFO"


def test_values_mean_what_they_would_on_the_command_line(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    text = "hosts: [no, 10:20]\ncache_capacity: 010\noutput_filename: ~/1e3\nmpi_args: -x\n  'A b'"

    assert read(text) == {
        "hosts": "no,10:20",
        "cache_capacity": 10,
        "output_filename": "/home/me/1e3",
        "mpi_args": ["-x", "A b"],
    }


@pytest.mark.parametrize(
    ("right", "wrong", "line", "cause"),
    [
        ("threshold", "treshold", 3, "Did you mean 'fusion_threshold_mb'?"),
        ("timeline", "timelines", 5, "Did you mean 'timeline'?"),
        ("  filename", "filename", 6, "cannot have the key 'filename'"),
        ("level", "colour", 8, "It has hide_timestamp, level,"),
        ("32", "32 MB", 3, "params.fusion_threshold_mb: it is '32 MB', but must be a number"),
        ("32", "0,5", 3, "'0,5', but must be a number"),
        ("32", "[32]", 3, "takes plain values, not a list"),
        ("32", "32\n  fusion-threshold-mb: 8", 4, "already set on line 3"),
        ("INFO", "LOUD", 8, "'LOUD' is not one of"),
        ("p: true", "p: maybe", 9, "'maybe' is not a valid boolean"),
        ("gloo", "nccl", 1, "'nccl', but must be gloo, mpi or js"),
        ("controller: gloo", "hosts: a:two", 1, "'a:two' must look like"),
        ("controller: gloo", "hostfile: /no/such/file", 1, "No such file"),
        ("filename: ", "filename:", 6, "with the space, but found 'filename:my"),
        ("filename: ", "filename = ", 6, "expected 'key: value'"),
        (".json", ".json\n    mark_cycles:true", 6, "runs on into the next line"),
        ("my größe.json", "\u201cmy.json\u201d", 6, "curly quotes"),
        ("my größe.json", '"C:\\0"', 6, "single quotes"),
        ("my größe.json", "'open", 10, "from line 6"),
        ("ö", "\udcf6", 6, "not valid UTF-8"),
        ("ö", "\x1b", 6, "U+001B"),
        ("  level", "\tlevel", 9, "Line 8 is indented with a tab"),
        ("  hier", "   hier", 4, "Check the indentation"),
        ("controller", "```yaml\ncontroller", 1, "'```yaml' is not valid YAML"),
    ],
)
def test_a_fault_is_named_with_its_line(right, wrong, line, cause):
    content = TEXT.replace(right, wrong).encode(errors="surrogateescape")

    with pytest.raises(ValueError, match=f"config.yaml: line {line}: .*{re.escape(cause)}"):
        read(content)
