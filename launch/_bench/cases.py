"""What is measured: the cases, and the arrival patterns that they draw from."""

from __future__ import annotations

import enum
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from adaptrain.launch._bench.globs import select_names

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


class Layout(str, enum.Enum):
    LOCAL = "2 local ranks"
    HOSTS = "a rank on each host"
    SLOTS = "a rank in each slot"


class Collective(str, enum.Enum):
    ALLREDUCE = "allreduce"
    BROADCAST = "broadcast"
    ALLGATHER = "allgather"
    REDUCESCATTER = "reducescatter"
    ALLTOALL = "alltoall"


class Framework(str, enum.Enum):
    PYTORCH = "PyTorch"
    TENSORFLOW = "TensorFlow"


class Figure(str, enum.Enum):
    TAIL = "tail"
    CALL = "time per call"
    STEP = "time per step"
    TENSOR = "time per tensor"
    IDLE_CPU = "CPU while idle"
    WAITING_CPU = "CPU while waiting"
    MEMORY = "peak memory growth"

    @property
    def unit(self) -> str:
        if self in (Figure.IDLE_CPU, Figure.WAITING_CPU):
            return "cores"
        return "bytes" if self is Figure.MEMORY else "seconds"

    @property
    def is_resource(self) -> bool:
        """Whether the figure describes adaptrain's processes, which then host no peer."""
        return self not in (Figure.TAIL, Figure.CALL, Figure.STEP)


@dataclass(frozen=True)
class Arrivals:
    """``late_ranks`` ranks are ``seconds`` late, or all ranks arrive uniformly within them."""

    late_ranks: int = 0
    seconds: float = 0.0
    uniform: bool = False

    def draw(self, ranks: int, generator: random.Random) -> list[float]:
        """Each rank's delay in seconds."""
        if self.uniform:
            return [generator.uniform(0, self.seconds) for _ in range(ranks)]
        late = generator.sample(range(ranks), self.late_ranks)
        return [self.seconds if rank in late else 0.0 for rank in range(ranks)]


@dataclass(frozen=True)
class Case:
    """A round makes ``lead_in`` untimed calls or steps, then ``calls`` timed ones."""

    name: str
    summary: str
    figure: Figure
    layout: Layout
    rounds: int
    tensor_bytes: int = 0
    tensors: int = 1
    named: bool = True
    arrivals: Arrivals = Arrivals()
    lead_in: int = 0
    calls: int = 1
    idle_seconds: float = 0.0
    warm_up_rounds: int = 1
    collective: Collective = Collective.ALLREDUCE
    framework: Framework = Framework.PYTORCH

    @property
    def statistic(self) -> str:
        # Uniform arrivals mix easy and hard rounds, and a median would hide the hard ones.
        return "mean" if self.arrivals.uniform else "median"


def _tail(
    name: str, summary: str, arrivals: Arrivals, layout: Layout = Layout.HOSTS, rounds: int = 7
) -> Case:
    return Case(
        f"tail/{name}",
        f"16 MiB, {summary}",
        Figure.TAIL,
        layout,
        rounds,
        tensor_bytes=16 * MIB,
        arrivals=arrivals,
    )


def _back_to_back(size: str, tensor_bytes: int, calls: int, *, named: bool = True) -> Case:
    return Case(
        f"size/{size.replace(' ', '')}{'' if named else '-unnamed'}",
        f"{size}, back to back{'' if named else ', without a name'}",
        Figure.CALL,
        Layout.LOCAL,
        rounds=11,
        tensor_bytes=tensor_bytes,
        named=named,
        lead_in=max(1, calls // 10),
        calls=calls,
    )


def _other_collectives(place: str, layout: Layout) -> list[Case]:
    sizes = {
        Collective.BROADCAST: "16 MiB from rank 0",
        Collective.ALLGATHER: "16 MiB of output",
        Collective.REDUCESCATTER: "16 MiB of input",
        Collective.ALLTOALL: "16 MiB from each rank",
    }
    # A call on one host is too short to be timed alone.
    repeats = layout is Layout.LOCAL
    return [
        Case(
            f"{collective.value}/{place}",
            f"{size}, {'back to back' if repeats else 'all ranks together'}",
            Figure.CALL if repeats else Figure.TAIL,
            layout,
            rounds=11 if repeats else 5,
            tensor_bytes=16 * MIB,
            lead_in=2 if repeats else 0,
            calls=10 if repeats else 1,
            collective=collective,
        )
        for collective, size in sizes.items()
    ]


def _training(name: str, layout: Layout, rounds: int, calls: int, late_by: float = 0) -> Case:
    return Case(
        f"train/{name}",
        "MLP of 98 tensors" + (f", one rank {late_by} s late each step" if late_by else ""),
        Figure.STEP,
        layout,
        rounds,
        arrivals=Arrivals(1, late_by) if late_by else Arrivals(),
        lead_in=1,
        calls=calls,
    )


def _in_tensorflow(case: Case) -> Case:
    return replace(
        case,
        name=case.name.replace("train/", "train-tf/"),
        summary=f"{case.summary}, in tf.function",
        framework=Framework.TENSORFLOW,
    )


def _resources(place: str, layout: Layout) -> list[Case]:
    return [
        # First, since memory that an earlier case took and freed could be reused unseen.
        Case(
            f"memory/{place}",
            "2 GiB, one rank 3 s late",
            Figure.MEMORY,
            layout,
            rounds=1,
            tensor_bytes=2 * GIB,
            # Long enough for the early ranks to fill their staging memory at 1 Gbit/s.
            arrivals=Arrivals(1, 3.0),
            warm_up_rounds=0,
        ),
        Case(
            f"idle/{place}",
            "1 s of sleep after an allreduce",
            Figure.IDLE_CPU,
            layout,
            rounds=3,
            tensor_bytes=MIB,
            lead_in=1,
            calls=0,
            idle_seconds=1.0,
            warm_up_rounds=0,
        ),
        Case(
            f"waiting/{place}",
            "1 MiB, one rank 1 s late",
            Figure.WAITING_CPU,
            layout,
            rounds=3,
            tensor_bytes=MIB,
            arrivals=Arrivals(1, 1.0),
            warm_up_rounds=0,
        ),
        *(
            Case(
                f"in-flight/{place}-{tensors}",
                f"{tensors:,} named tensors of 256 bytes at once",
                Figure.TENSOR,
                layout,
                rounds=7,
                tensor_bytes=256,
                tensors=tensors,
            )
            for tensors in (1_000, 10_000)
        ),
    ]


_TRAINING_ACROSS_HOSTS = (
    _training("hosts", Layout.HOSTS, rounds=5, calls=3),
    _training("hosts-one-late", Layout.HOSTS, rounds=5, calls=3, late_by=0.2),
)

# Neighbours with the same layout and framework share their jobs, which are slow to start.
CASES = (
    _back_to_back("64 MiB", 64 * MIB, calls=4),
    _back_to_back("4 MiB", 4 * MIB, calls=50),
    _back_to_back("256 KiB", 256 * KIB, calls=200),
    _back_to_back("4 KiB", 4 * KIB, calls=200),
    _back_to_back("4 KiB", 4 * KIB, calls=200, named=False),
    *_other_collectives("local", Layout.LOCAL),
    _training("local", Layout.LOCAL, rounds=9, calls=10),
    *_TRAINING_ACROSS_HOSTS,
    *_other_collectives("hosts", Layout.HOSTS),
    _tail("one-late", "one rank 0.4 s late", Arrivals(1, 0.4)),
    _tail("two-late", "two ranks 0.4 s late together", Arrivals(2, 0.4)),
    _tail("uniform", "arrivals uniform over 0.8 s", Arrivals(0, 0.8, uniform=True), rounds=11),
    _tail("slightly-late", "one rank 0.07 s late", Arrivals(1, 0.07)),
    _tail("together", "all ranks together", Arrivals()),
    _tail("slots-one-late", "one rank 0.4 s late", Arrivals(1, 0.4), Layout.SLOTS, rounds=5),
    *map(_in_tensorflow, _TRAINING_ACROSS_HOSTS),
    *_resources("local", Layout.LOCAL),
    *_resources("hosts", Layout.HOSTS),
)


def select_cases(patterns: Sequence[str]) -> list[Case]:
    """The cases whose names match any of the globs, or all if there is none."""
    chosen = select_names("case", [case.name for case in CASES], patterns or ["*"])
    return [case for case in CASES if case.name in chosen]
