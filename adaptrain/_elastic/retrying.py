"""`run`, which calls a training function again whenever the job's ranks have changed."""

import functools
import traceback
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from adaptrain import _regrouping, _runtime
from adaptrain._elastic.census import MAX_TRIES, Call, Report, Verdict, judge
from adaptrain._elastic.state import State
from adaptrain._errors import HorovodInternalError, HostsUpdatedInterrupt
from adaptrain._notices import tell
from adaptrain._objects import gather_by_rank

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Translator = Callable[[Exception], bool]
_STATE_IS_LOST = (
    "Every rank that had the job's state was lost before a newcomer had received it. Start the job "
    "again from a checkpoint."
)


@dataclass
class _Process:
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    next_call: int = 0
    has_synced: bool = False
    is_in_a_call: bool = False


_process = _Process()


def run(
    func: _Function,
    *,
    translate: _Translator | None = None,
    abandon: Callable[[], object] = lambda: None,
) -> _Function:
    """The decorator, with two ways for a framework to take part.

    `translate` says whether another library's exception stands for a HorovodInternalError.
    `abandon` drops what an attempt has left half done.
    """
    if not callable(func):
        raise TypeError(f"run decorates a function, not {func!r}.")
    name = getattr(func, "__qualname__", type(func).__name__)

    @functools.wraps(func)
    def wrapper(state: State, *args: Any, **kwargs: Any) -> Any:
        _check_call(name, state)
        call = Call(_process.next_call, _signature(name, state, [*args, *kwargs.values()]))
        _process.is_in_a_call = True
        try:
            attempts = _Attempts(state, call, translate)
            return attempts.make(lambda: func(state, *args, **kwargs), abandon)
        finally:
            # Out here, nothing would catch the interrupt that a commit raises for a newcomer.
            _process.is_in_a_call = state._is_in_step = False

    return cast(_Function, wrapper)


def _check_call(name: str, state: object) -> None:
    if not isinstance(state, State):
        raise TypeError(
            f"The first argument of {name}() is a {type(state).__name__}, but elastic.run needs a "
            "state, such as ObjectState or TorchState."
        )
    if not hasattr(state, "_state_number"):
        raise TypeError(f"{type(state).__name__}.__init__() must call super().__init__().")
    if _process.is_in_a_call:
        raise ValueError(
            f"{name}() was called from another function that has elastic.run. Decorate only the "
            "outer one."
        )


def _signature(name: str, state: State, arguments: Iterable[object]) -> str:
    plain = [one for one in arguments if isinstance(one, int | float | str | None)]
    return repr((name, state._state_number, plain))


class _Attempts:
    def __init__(self, state: State, call: Call, translate: _Translator | None) -> None:
        self._state, self._call, self._translate = state, call, translate
        self._needs_sync = True
        self._needs_restore = False
        self._is_reset = False
        self._is_counting = False
        self._error: Exception | None = None
        self._futile_tries = 0
        self._progress: tuple[int, list[int]] | None = None
        self._tried_with: tuple[str, ...] = ()
        self._first_rank = _runtime.rank()

    def make(self, attempt: Callable[[], Any], abandon: Callable[[], object]) -> Any:
        # It may have changed since it was made, as by loading a checkpoint.
        self._state.save()
        _process.has_synced |= self._state._is_in_step
        while True:
            commits = self._state._commit_count
            self._state._is_in_step = False
            try:
                return attempt() if self._prepare() else None
            except HostsUpdatedInterrupt as interrupt:
                self._needs_sync |= not interrupt.skip_sync
            except _FinalError as final:
                raise final.error from final.__cause__
            except Exception as error:
                if not self._can_survive(error):
                    raise
                # Its frames hold tensors, and perhaps a data loader's processes.
                traceback.clear_frames(error.__traceback__)
                self._error = self._error or error
                self._needs_sync = self._needs_restore = True
            self._note_progress(self._state._commit_count - commits)
            self._is_reset = True
            abandon()
            # A job that carries on has regrouped by itself, and must keep its ranks.
            if _runtime.mode() != "carry-on":
                _regrouping.regroup()

    def _note_progress(self, commits: int) -> None:
        """A function that commits before the call that fails gets no further for that."""
        last, self._progress = self._progress, (commits, self._state._saved_counters())
        is_futile = not commits or self._progress == last
        self._futile_tries = self._futile_tries + 1 if is_futile else 0

    def _can_survive(self, error: Exception) -> bool:
        is_translated = self._translate is not None and self._translate(error)
        if not isinstance(error, HorovodInternalError) and not is_translated:
            return False
        if _runtime.mode() == "elastic":
            return True
        # A census can fail only for want of a rank.
        if self._is_counting or not _runtime.is_initialized():
            return False
        return _runtime.mode() == "carry-on" or _runtime.session().failure() is None

    def _prepare(self) -> bool:
        """Brings all ranks to one state. Returns False if the job is past this call."""
        state = self._state
        _regrouping.enter()
        # Only now: until the ranks had regrouped, calls in flight could still write to it.
        if self._needs_restore:
            state.restore()
            self._needs_restore = False
        verdict = self._take_census()
        if verdict.behind:
            _process.next_call = self._call.number + 1
            return False
        self._call = verdict.call
        _process.next_call = self._call.number + 1
        self._act_on(verdict)
        # On newcomers too, or a callback's collective calls would wait for them.
        if verdict.is_reset:
            state.on_reset()
        if verdict.needs_sync:
            state.sync()
        else:
            state.save()
        state._is_in_step = _process.has_synced = True
        self._needs_sync = False
        return True

    def _take_census(self) -> Verdict:
        """Repeats it for as long as other ranks are on their way to this call."""
        report = Report(
            _process.name,
            self._call,
            has_state=_process.has_synced or not _regrouping.is_newcomer(),
            needs_sync=self._needs_sync,
            is_reset=self._is_reset,
            failure=_describe(self._error) if self._error else "",
            futile_tries=self._futile_tries,
            tried_with=self._tried_with,
        )
        self._is_counting = True
        while True:
            verdict = judge(gather_by_rank(lambda: report, "adaptrain.elastic.census"))
            if verdict.source in verdict.behind and _runtime.mode() == "elastic":
                # It was rolled back in a call that others have finished, so one of those must lead.
                if _runtime.rank() in verdict.behind:
                    _regrouping.state_outdated()
                raise HostsUpdatedInterrupt(skip_sync=False)
            if not verdict.behind or _runtime.rank() in verdict.behind:
                self._is_counting = False
                return verdict

    def _act_on(self, verdict: Verdict) -> None:
        if verdict.source is None:
            raise _FinalError(RuntimeError(_STATE_IS_LOST))
        error, self._error = self._error, None
        if verdict.is_hopeless:
            failure = HorovodInternalError(
                f"elastic.run has given up after {MAX_TRIES} tries with the same ranks and no "
                f"progress. {verdict.failures[0]}"
            )
            raise _FinalError(failure) from error
        if verdict.processes != self._tried_with:
            self._futile_tries, self._tried_with = 0, verdict.processes
        self._state._source_rank = verdict.source
        if verdict.is_reset and _runtime.rank() == verdict.source:
            self._log(verdict)

    def _log(self, verdict: Verdict) -> None:
        if _runtime.settings().log_level in ("error", "fatal"):
            return
        point = "the last commit" if verdict.failures else "where it was"
        if not _process.has_synced and self._first_rank != 0:
            point = f"the first state of rank {self._first_rank}, as rank 0 never shared its own"
        cause = " | ".join(verdict.failures[:3]) or "The hosts have changed."
        size = len(verdict.processes)
        tell(f"reset to size {size}, going on from {point}. {cause}")


class _FinalError(Exception):
    """Carries an error past the handler that would try again."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


def _describe(error: Exception) -> str:
    # TensorFlow puts a page of stack around the cause.
    _, is_wrapped, text = str(error).rpartition("HorovodInternalError: ")
    cause = text.partition("\n")[0] if is_wrapped else text
    return " ".join(cause.split())[:300] or type(error).__name__
