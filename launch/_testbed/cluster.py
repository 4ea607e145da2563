"""A testbed that is steered from outside, and so outlasts the commands that run on it."""

from __future__ import annotations

import subprocess
from pathlib import Path

import psutil

from adaptrain.launch._testbed import TOOLS, testbed_command


class Cluster:
    """Every process in it ends with ``close``, or with the process that made it."""

    def __init__(self, hosts: int, rate: str = "1gbit") -> None:
        self._keeper = psutil.Popen(
            [*testbed_command(hosts, rate), "sh", "-c", "echo up; read _"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Ctrl-C is for the owner, who then closes the cluster.
            start_new_session=True,
        )
        if not self._keeper.stdout.readline():
            self.close()
            raise RuntimeError(f"The testbed ended with status {self._keeper.returncode}.")
        (first,) = self._keeper.children()
        # The prefix that takes a command into the cluster, though to none of its hosts.
        self.entrance = ["nsenter", "--target", str(first.pid), "--mount", "--pid"]

    def prefix(self, host: int, folder: Path) -> list[str]:
        """Makes a command run on that host, in that folder, with the caller's environment."""
        return [*self.entrance, f"{TOOLS}/on-host", str(host), str(folder)]

    def close(self) -> None:
        self._keeper.stdin.close()
        self._keeper.stdout.close()
        self._keeper.wait()
