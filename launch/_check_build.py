"""What this installation can do, and how to get what it lacks."""

import contextlib
import functools
import importlib
import importlib.metadata
import shutil
import sys

from adaptrain.launch._find_mpi import MpiUnavailable, find_mpi

_DISTRIBUTIONS = {
    "PyTorch": ("torch",),
    "TensorFlow": ("tensorflow", "tensorflow-cpu", "tf-nightly", "tf-nightly-cpu"),
    "Keras": ("keras", "tf-keras", "keras-nightly"),
}


def own_version() -> str:
    return importlib.metadata.version("adaptrain")


def horovod_version() -> str:
    """The release whose interface adaptrain has, which is what Horovod's scripts ask about."""
    return str(importlib.import_module("horovod").__version__)


def describe_build() -> str:
    rows = {
        "Native engine": _engine(),
        **{name: _framework(name) for name in _DISTRIBUTIONS},
        "MPI": _mpi(),
        "ssh": _ssh(),
    }
    lines = [f"adaptrain {own_version()} in {sys.executable}", ""]
    for name, (present, detail) in rows.items():
        lines.append(f"{_box(present)} {name}: {detail}")
    return "\n".join(lines)


def describe_build_as_horovod() -> str:
    """First in Horovod's layout, which set-up scripts search for lines such as "[X] Gloo"."""
    has_engine = _engine()[0]
    controllers = {"MPI": has_engine and _mpi()[0], "Gloo": has_engine}
    frameworks = {name: _framework(name)[0] for name in ("TensorFlow", "PyTorch")}
    lists = {
        "Frameworks": {**frameworks, "MXNet": False},
        "Controllers": controllers,
        "Tensor Operations": {"NCCL": False, "DDL": False, "CCL": False, **controllers},
    }
    lines = [f"Horovod v{horovod_version()}:", ""]
    for title, items in lists.items():
        boxes = (f"    {_box(present)} {name}" for name, present in items.items())
        lines += [f"Available {title}:", *boxes, ""]
    return "\n".join([*lines, describe_build()])


def _box(present: bool) -> str:
    return "[X]" if present else "[ ]"


def _engine() -> tuple[bool, str]:
    try:
        importlib.import_module("adaptrain._native")
    except ImportError as error:
        return False, f"{error}. Install adaptrain again, with a C++ compiler on PATH."
    return True, "shared memory and TCP, on the CPU"


def _framework(name: str) -> tuple[bool, str]:
    for distribution in _DISTRIBUTIONS[name]:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return True, importlib.metadata.version(distribution)
    return False, f"`pip install {_DISTRIBUTIONS[name][0]}` is enough; adaptrain needs no rebuild."


@functools.cache
def _mpi() -> tuple[bool, str]:
    try:
        mpi = find_mpi()
    except MpiUnavailable as reason:
        return False, f"{reason} Jobs run without it, as with --gloo."
    return True, f"{mpi.vendor} {mpi.version}, started by {mpi.mpirun}"


def _ssh() -> tuple[bool, str]:
    path = shutil.which("ssh")
    return bool(path), path or "install an OpenSSH client to start ranks on other hosts."
