"""Runs socket work beside a caller that blocks in MPI, or that has an event loop of its own."""

import asyncio
import concurrent.futures
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from adaptrain._bootstrap.exchange import Deadline

T = TypeVar("T")


class BackgroundLoop:
    def __init__(self, deadline: Deadline, name: str = "adaptrain-start") -> None:
        self._deadline = deadline
        # Not new_event_loop(), which would follow a policy that the user has installed.
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def start(self, work: Coroutine[Any, Any, T]) -> concurrent.futures.Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T], awaited: str, extra_seconds: float = 0.0) -> T:
        """The result of ``work``, or an error that names what was ``awaited`` in vain."""
        future = self.start(work)
        concurrent.futures.wait([future], self._deadline.remaining() + extra_seconds)
        if not future.done():
            raise self._deadline.error(awaited)
        return future.result()

    def close(self) -> None:
        """Cancels the work that is left, and lets it clean up."""
        self.start(_cancel_other_tasks()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _cancel_other_tasks() -> None:
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
