"""A training job on a testbed of its own, with the means to harm it and to see what follows."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import psutil

from adaptrain.launch._bench.cases import Event, Mode
from adaptrain.launch._bench.faults.journal import JOURNAL_VARIABLE, Journal, Step, Worker
from adaptrain.launch._bench.job import JobError
from adaptrain.launch._testbed import set_host_link
from adaptrain.launch._testbed.cluster import Cluster

_PATIENCE_SECONDS = 120.0
_POLL_SECONDS = 0.01
_TORCHRUN_PORT = 29400


class WatchedJob:
    """A rank on each of ``hosts``. The launcher has host0 to itself, so any rank can be cut off."""

    def __init__(self, hosts: Sequence[int], failure_timeout_seconds: float) -> None:
        self.hosts = list(hosts)
        self.failure_timeout_seconds = failure_timeout_seconds
        self._launchers: list[psutil.Popen] = []
        with contextlib.ExitStack() as resources:
            self._folder = Path(
                resources.enter_context(tempfile.TemporaryDirectory(prefix="adaptrain-"))
            )
            self._log = resources.enter_context((self._folder / "output").open("ab"))
            self.journal = Journal(self._folder / "journal")
            resources.callback(self.journal.close)
            resources.callback(self._reap_launchers)
            self.cluster = Cluster(max(hosts) + 1)
            resources.callback(self.cluster.close)
            self._resources = resources.pop_all()

    def __enter__(self) -> WatchedJob:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def start(
        self,
        mode: Mode,
        arguments: Sequence[str],
        options: Sequence[str] = (),
        variables: Mapping[str, str] | None = None,
    ) -> None:
        """Returns at once. Each rank is Python with these ``arguments``."""
        environment = {
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "ADAPTRAIN_FAILURE_TIMEOUT_SECONDS": str(self.failure_timeout_seconds),
            JOURNAL_VARIABLE: str(self._folder / "journal"),
            **(variables or {}),
        }
        if mode is Mode.TORCHRUN:
            # Its ranks would otherwise meet again in a store that still has their old addresses.
            environment |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "eth0"}
            commands = dict.fromkeys(self.hosts, self._torchrun())
        else:
            commands = {0: self._adaptrun(mode)}
        for host, command in commands.items():
            prefix = self.cluster.prefix(host, Path.cwd())
            self._launchers.append(
                psutil.Popen(
                    [*prefix, *command, *options, sys.executable, *arguments],
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=self._log,
                    stderr=self._log,
                    start_new_session=True,
                )
            )

    def offer(self, hosts: Sequence[int]) -> None:
        """Sets what an elastic job's discovery script prints."""
        draft = self._folder / "hosts.new"
        draft.write_text("".join(f"host{host}:1\n" for host in hosts))
        draft.replace(self._folder / "hosts")

    def strike(self, victim: Worker, event: Event) -> float:
        """Returns the time just before the fault."""
        victim.is_lost = True
        before = time.monotonic()
        if event is Event.CUT:
            self.set_link(victim.steps[-1].host, False)
        else:
            victim.process.send_signal(signal.SIGKILL if event is Event.KILL else signal.SIGSTOP)
        return before

    def set_link(self, host: int, up: bool) -> None:
        set_host_link(host, up, entrance=self.cluster.entrance)

    def await_team(self, hosts: Collection[int], since: float = 0) -> dict[Worker, Step]:
        """Waits until each of these hosts has finished a step with exactly these hosts.

        Returns the worker on each, in the order of their ranks, and its first such step.
        """
        found: dict[int, tuple[Worker, Step]] = {}

        def is_complete() -> bool:
            for worker in self.journal.workers:
                if not worker.is_lost:
                    for step in _latest_first(worker.steps, since):
                        if sorted(step.hosts) == sorted(hosts):
                            found[step.host] = (worker, step)
            return len(found) == len(hosts)

        self.wait_until(is_complete, f"a step among hosts {', '.join(map(str, hosts))}")
        _, any_step = next(iter(found.values()))
        return dict(found[host] for host in any_step.hosts)

    def wait_until(self, condition: Callable[[], object], awaited: str) -> None:
        patience = _PATIENCE_SECONDS + self.failure_timeout_seconds
        deadline = time.monotonic() + patience
        while not condition():
            status = self.status
            if status is not None:
                self.journal.read(0)
                if condition():
                    return
                raise self.error(f"the job ended with status {status} before {awaited}")
            if time.monotonic() > deadline:
                raise self.error(f"waited {patience:g} s in vain for {awaited}")
            self.journal.read(_POLL_SECONDS)

    def watch(self, seconds: float) -> None:
        """Lets the job run for that long."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.journal.read(min(left, _POLL_SECONDS))
            if (status := self.status) is not None:
                raise self.error(f"the job ended with status {status}")

    def await_exit(self) -> int | None:
        self.wait_until(lambda: self.status is not None, "the launcher's exit")
        return self.status

    @property
    def status(self) -> int | None:
        """That of the launcher, or of the first of torchrun's to have exited."""
        return next((one.returncode for one in self._launchers if one.poll() is not None), None)

    @property
    def launcher(self) -> psutil.Process:
        """The one of adaptrun's two processes that does the work."""
        (guard,) = self._launchers[0].children()
        (working,) = guard.children()
        return working

    @property
    def output(self) -> str:
        return (self._folder / "output").read_text(errors="replace")

    def error(self, reason: str) -> JobError:
        """Shows the job's output, which is kept back while it only tells of the planned faults."""
        print(self.output, end="", file=sys.stderr)
        return JobError(reason)

    def _adaptrun(self, mode: Mode) -> list[str]:
        command = [sys.executable, "-m", "adaptrain.launch", "-np", str(len(self.hosts))]
        if mode is not Mode.ELASTIC:
            command += ["-H", ",".join(f"host{host}:1" for host in self.hosts)]
            return [*command, "--carry-on"] if mode is Mode.CARRY_ON else command
        self.offer(self.hosts)
        script = self._folder / "discover"
        script.write_text('#!/bin/sh\nexec cat "${0%/*}/hosts"\n')
        script.chmod(0o755)
        limits = ["--min-np", "2", "--max-np", str(len(self.hosts))]
        return [*command, *limits, "--host-discovery-script", str(script)]

    def _torchrun(self) -> list[str]:
        return [
            *(sys.executable, "-m", "torch.distributed.run", "--no-python"),
            *("--nnodes", str(len(self.hosts)), "--max-restarts", "1000"),
            *("--rdzv-backend", "c10d", "--rdzv-endpoint", f"host{self.hosts[0]}:{_TORCHRUN_PORT}"),
        ]

    def _reap_launchers(self) -> None:
        for launcher in self._launchers:
            launcher.wait()


def _latest_first(steps: list[Step], since: float) -> list[Step]:
    """Looks no further back, since a long run has tens of thousands."""
    recent = []
    for step in reversed(steps):
        if step.finish <= since:
            break
        recent.append(step)
    return recent
