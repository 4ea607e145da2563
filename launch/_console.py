"""Writes the job's output: to the launcher's own, and to files."""

import asyncio
import contextlib
import os
import re
import select
import time
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from adaptrain.launch._output import STDERR, STDOUT

_STREAM_NAMES = {STDOUT: "stdout", STDERR: "stderr"}
_TOKEN = re.compile(rb"[^\r\n]+|[\r\n]")


@dataclass(frozen=True)
class OutputStyle:
    tags: bool = False
    timestamps: bool = False
    folder: str | None = None

    def prefix(self, rank: int, stream: int) -> bytes:
        stamp = time.strftime("%a %b %d %H:%M:%S %Y") if self.timestamps else ""
        if self.tags:
            return f"{stamp}[{rank}]<{_STREAM_NAMES[stream]}>:".encode()
        return f"{stamp} ".encode() if stamp else b""


class Page:
    """Lays out what several writers send to one place, so that a line has one writer's text."""

    def __init__(self) -> None:
        # Who has written on the last line, if that has not ended.
        self._writer: Hashable = None
        self._at_margin = True
        self._is_redrawn = False
        self._cut_off: set[Hashable] = set()

    def add_unchanged(self, writer: Hashable, data: bytes) -> bytes:
        self._writer = None if data.endswith(b"\n") else writer
        return data

    def add(self, writer: Hashable, prefix: bytes, data: bytes) -> bytes:
        """``data``, with ``prefix`` wherever a line starts or a progress bar draws it again."""
        if writer in self._cut_off:
            self._cut_off.remove(writer)
            data = re.sub(rb"\A\r?\n", b"", data)  # Its line has been ended already.
        parts = []
        takes_over_a_bar = self._is_redrawn and re.match(rb"\r(?!\n)", data)
        if data and self._writer not in (None, writer) and not takes_over_a_bar:
            self._cut_off.add(self._writer)
            parts.append(b"\n")
            self._end_line()
        for token in _TOKEN.findall(data):
            if token == b"\n":
                parts.append(token if self._writer else prefix + token)
                self._end_line()
            elif token == b"\r":
                parts.append(token)
                self._writer, self._at_margin, self._is_redrawn = writer, True, True
            else:
                parts.append(prefix + token if self._at_margin else token)
                self._writer, self._at_margin = writer, False
        return b"".join(parts)

    def forget(self, writer: Hashable) -> None:
        self._cut_off.discard(writer)

    def _end_line(self) -> None:
        self._writer, self._at_margin, self._is_redrawn = None, True, False


@dataclass(frozen=True)
class _Sink:
    descriptor: int
    page: Page
    thread: ThreadPoolExecutor
    path: Path | None = None


class Console:
    """Threads do the writing, so that a pager or a slow disk cannot hold up the launcher."""

    def __init__(self, style: OutputStyle, on_error: Callable[[OSError], None]) -> None:
        self._style, self._on_error = style, on_error
        output = _Sink(STDOUT, Page(), ThreadPoolExecutor(1))
        errors = _Sink(STDERR, Page(), ThreadPoolExecutor(1))
        if os.path.sameopenfile(STDOUT, STDERR):
            errors = _Sink(STDERR, output.page, output.thread)
        self._streams = {STDOUT: output, STDERR: errors}
        self._files: dict[tuple[int, int], _Sink] = {}
        self._file_thread = ThreadPoolExecutor(1)
        self._digits = 1

    def open_files(self, size: int) -> None:
        """For the ranks that the job starts with."""
        self._digits = len(str(size - 1))
        for rank in range(size):
            self._open_files_of(rank)

    @contextlib.contextmanager
    def serving(self, rank: int) -> Iterator[None]:
        """While its output arrives. Workers may come and go for weeks, and leave nothing behind."""
        self._open_files_of(rank)
        yield
        for stream, sink in self._streams.items():
            sink.page.forget((rank, stream))
            if file := self._files.pop((rank, stream), None):
                self._file_thread.submit(os.close, file.descriptor)

    def _open_files_of(self, rank: int) -> None:
        if self._style.folder is None or (rank, STDOUT) in self._files:
            return
        folder = Path(self._style.folder, f"rank.{rank:0{self._digits}}")
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for stream, name in _STREAM_NAMES.items():
                descriptor = os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
                self._files[rank, stream] = _Sink(
                    descriptor, Page(), self._file_thread, folder / name
                )
        except OSError as error:
            self._on_error(error)

    async def show(self, rank: int, stream: int, data: bytes) -> None:
        writer, prefix = (rank, stream), self._style.prefix(rank, stream)
        for sink in filter(None, (self._files.get(writer), self._streams[stream])):
            await self._write(sink, self._lay_out(sink.page, writer, prefix, data))

    async def show_diagnostics(self, data: bytes) -> None:
        """What mpirun or ssh prints."""
        sink = self._streams[STDERR]
        await self._write(sink, self._lay_out(sink.page, "carrier", b"", data))

    async def say(self, text: str) -> None:
        """The launcher's own words, on a line of their own even after a progress bar."""
        sink = self._streams[STDERR]
        await self._write(sink, sink.page.add("launcher", b"", os.fsencode(f"adaptrun: {text}\n")))

    def _lay_out(self, page: Page, writer: Hashable, prefix: bytes, data: bytes) -> bytes:
        if self._style.tags or self._style.timestamps:
            return page.add(writer, prefix, data)
        return page.add_unchanged(writer, data)

    async def _write(self, sink: _Sink, data: bytes) -> None:
        try:
            await asyncio.wrap_future(sink.thread.submit(_write_all, sink.descriptor, data))
        except OSError as error:
            error.filename = sink.path
            self._on_error(error)


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # Another user of the terminal has made it non-blocking.
            select.select([], [descriptor], [])
