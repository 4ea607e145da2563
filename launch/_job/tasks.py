"""Background work that is forgotten once it is done, however long the job runs."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from typing import Any


class Tasks:
    def __init__(self, on_error: Callable[[BaseException], None]) -> None:
        self._on_error = on_error
        self.running: set[asyncio.Task[None]] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self.running.add(task)
        task.add_done_callback(self._finished)
        return task

    def cancel(self) -> None:
        for task in self.running:
            task.cancel()

    def _finished(self, task: asyncio.Task[None]) -> None:
        self.running.remove(task)
        if not task.cancelled() and (error := task.exception()):
            self._on_error(error)


async def wait_for_all(awaited: Iterable[asyncio.Future[None]], seconds: float | None) -> None:
    if pending := set(awaited):
        await asyncio.wait(pending, timeout=seconds)
