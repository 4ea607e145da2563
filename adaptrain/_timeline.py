"""Copies the engine's journal into a trace file while the job runs."""

import os
import threading

from adaptrain import _native
from adaptrain._notices import tell
from adaptrain._trace import Trace

_INTERVAL_SECONDS = 0.01

# By path. A job that starts again after shutdown() adds to its timeline.
_resumable: dict[str, Trace] = {}


class Timeline:
    """One job's or epoch's timeline. Only rank 0, which keeps the journal, writes it."""

    def __init__(self) -> None:
        self._session: _native.Session | None = None
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self._writer: threading.Thread | None = None
        # The path and `mark_cycles` on every rank, since any may be rank 0 in the next epoch.
        self.wanted: tuple[str, bool] | None = None

    def attach(self, session: _native.Session, *, inherited_in: int = 0) -> None:
        """On rank 0. `inherited_in` is the epoch, if the job is under way."""
        self._session = session
        if self.wanted is None:
            return
        path, mark_cycles = self.wanted
        if path not in _resumable or not os.path.exists(_resumable[path].path):
            # The first rank 0's file is the only record of what came before.
            stem, suffix = os.path.splitext(path)
            _resumable[path] = Trace(f"{stem}.{inherited_in}{suffix}" if inherited_in else path)
        with self._lock:
            self._record(session, _resumable[path], mark_cycles)

    def start(self, path: str, mark_cycles: bool) -> None:
        path = os.path.abspath(path)
        with self._lock:
            self.stop()
            if self._session is not None:
                _resumable[path] = Trace(path)
                self._record(self._session, _resumable[path], mark_cycles)
            self.wanted = path, mark_cycles

    def stop(self) -> None:
        with self._lock:
            self.wanted = None
            if self._writer is not None:
                self._stopping.set()
                self._writer.join()
                self._writer = None

    def _record(self, session: _native.Session, trace: Trace, mark_cycles: bool) -> None:
        self._stopping.clear()
        session.keep_journal(True)
        self._writer = threading.Thread(
            target=self._write,
            args=(session, trace, mark_cycles),
            name="adaptrain-timeline",
            daemon=True,
        )
        self._writer.start()

    def _write(self, session: _native.Session, trace: Trace, mark_cycles: bool) -> None:
        try:
            is_last = False
            while not is_last:
                is_last = self._stopping.wait(_INTERVAL_SECONDS)
                trace.add(session.take_journal(), mark_cycles)
            trace.end_open_calls()
        except OSError as error:
            # A full disk should cost the timeline, and not the training run.
            tell(f"the timeline {trace.path} ends early: {error}")
        finally:
            session.keep_journal(False)
            session.take_journal()
