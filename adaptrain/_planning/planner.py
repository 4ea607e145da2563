"""The lowest rank's hand on the engine: it has the links measured, and sets the strategy."""

import contextlib
import threading
import time
from collections.abc import Sequence

from adaptrain import _native
from adaptrain._errors import HorovodInternalError
from adaptrain._notices import tell
from adaptrain._planning.accounts import Accounts
from adaptrain._planning.autotune import Autotuner
from adaptrain._planning.drift import Cause, Drift, is_worth_switching
from adaptrain._planning.files import load_strategy, save_strategy
from adaptrain._planning.network import Network
from adaptrain._planning.profile import Measurement, Placement, Profile, Round
from adaptrain._planning.record import Record
from adaptrain._planning.strategy import Strategy
from adaptrain._planning.survey import best_links, survey
from adaptrain._planning.survivors import Survivors
from adaptrain._planning.synthesis import seconds_per_byte, synthesise
from adaptrain._settings import Settings

# A plan for part of the links could be far worse than none, so the first pass gets long.
_FIRST_PASS_SECONDS = 30.0
_USUAL_SURVEY_SECONDS = 1.5
_AUDIT_SECONDS = 1.0
_AUDIT_SECONDS_WHILE_TUNING = 0.1
# A survey pauses the job, and after one change of members another often follows.
_SURVEY_DELAY_SECONDS = 2.0
_STOP_SECONDS = 5.0
_MOST_TREES = 8


class Planner:
    """Any thread may use it."""

    def __init__(
        self,
        session: _native.Session,
        placement: Placement,
        settings: Settings,
        live: Sequence[int] | None = None,
    ) -> None:
        self._session, self._job, self._settings = session, placement, settings
        self._survivors = Survivors(placement, live or range(len(placement.host_of_rank)))
        self._placement = self._survivors.placement
        self._hosts = len(self._placement.host_names)
        self._lock = threading.RLock()
        self._stopping = threading.Event()
        self.strategy = Strategy.plain(len(self._survivors.ranks))
        self._number = 0
        self._most_trees = _MOST_TREES
        self._drift: Drift | None = None
        self._record: Record | None = None
        self._tuner: Autotuner | None = None
        self._watcher: threading.Thread | None = None

    def start(self, at_once: bool = True) -> None:
        """Unless `at_once`, the job is under way, and nothing here may stop it or hold it up."""
        settings = self._settings
        if settings.record:
            self._record = Record(settings, self._job)
            first = self._survivors.strategy_in_job(self.strategy)
            self._record.add_plan(0, first, "The job starts with its ranks in order.")
        plans = not self._load_strategy(must_fit=at_once) and settings.adapts
        plans_later = plans and not at_once and self._hosts > 1
        if plans and not plans_later:
            self._plan_first()
        if settings.save_strategy and at_once:
            save_strategy(settings.save_strategy, self.strategy, self._placement)
        # Adasum's bits depend on the chunk size.
        if settings.autotune and not settings.deterministic:
            self._tuner = Autotuner(settings, self.strategy)
        if plans_later or settings.keeps_accounts or (settings.adapts and self._hosts > 2):
            watcher = threading.Thread(
                target=self._watch, args=(plans_later,), name="adaptrain-planner", daemon=True
            )
            watcher.start()
            self._watcher = watcher

    def stop(self) -> None:
        """Once the engine has stopped or lost a rank. It completes the record."""
        self._stopping.set()
        if self._watcher is not None:
            self._watcher.join(_STOP_SECONDS)

    def _load_strategy(self, must_fit: bool) -> bool:
        if not (path := self._settings.strategy):
            return False
        try:
            loaded = load_strategy(path, len(self._job.host_of_rank))
        except (OSError, ValueError) as error:
            if must_fit:
                raise
            tell(f"the job goes on without its strategy: {error}")
            return False
        self._adopt(loaded, f"It was loaded from {path}.")
        return True

    def _plan_first(self) -> None:
        # A peer may have left already. The first call will say so.
        with self._lock, contextlib.suppress(HorovodInternalError):
            self._replan("start-up")

    def pin(self, strategy: Strategy) -> None:
        """Calls that are made afterwards use it, whatever the links do."""
        with self._lock:
            self._drift = self._tuner = None
            self._adopt(strategy, "The program set it.")

    def replan(self, most_trees: int = _MOST_TREES) -> Strategy:
        """Measures the links now. Deterministic mode keeps its strategy, and so its bits."""
        with self._lock:
            self._most_trees = most_trees
            if not self._settings.deterministic:
                self._replan("request")
            return self.strategy

    def _replan(self, cause: Cause) -> None:
        network, seconds = self._measure(cause) if self._hosts > 1 else (None, 0.0)
        if network is None and self._drift is not None:
            return self._drift.on_survey(cause, time.monotonic(), seconds, None, switched=False)
        proposal = synthesise(self._placement, network, most_trees=self._most_trees)
        old, new = self.strategy, proposal.strategy
        if network is None:
            return self._adopt(new, proposal.reason)
        old_cost, new_cost = (seconds_per_byte(self._placement, network, it) for it in (old, new))
        # A strategy that the links did not choose, or that has too many trees, has no claim.
        is_fitted = self._drift is not None and len(old.trees) <= self._most_trees
        switches = not is_fitted or is_worth_switching(old, old_cost, new, new_cost)
        if switches:
            tuner = self._tuner
            self._adopt(tuner.tuning.applied_to(new) if tuner else new, proposal.reason)
        self._drift = self._drift or Drift()
        cost = new_cost if switches else old_cost
        return self._drift.on_survey(cause, time.monotonic(), seconds, cost, switched=switches)

    def _measure(self, cause: Cause) -> tuple[Network | None, float]:
        hosts, ranks = self._placement.host_of_rank, self._survivors.ranks
        host_of = dict(zip(ranks, hosts, strict=True))
        leaders = [ranks[hosts.index(host)] for host in range(self._hosts)]
        began = time.monotonic()
        budget: float | None = None
        is_whole = False

        def probe(rounds: Sequence[Round]) -> Profile:
            nonlocal budget, is_whole
            by_rank = [[(leaders[a], leaders[b]) for a, b in pairs] for pairs in rounds]
            before = time.monotonic()
            found = self._session.survey(by_rank, _FIRST_PASS_SECONDS if budget is None else budget)
            spent = time.monotonic() - before
            if budget is None:
                is_whole = len(found) == len(rounds)
                budget = max(_USUAL_SURVEY_SECONDS - spent, spent / 2)
            else:
                budget -= spent
            return [
                [Measurement(host_of[a], host_of[b], rate, lag) for a, b, rate, lag in findings]
                for findings in found
            ]

        profile = survey(self._placement, probe)
        seconds = time.monotonic() - began
        if self._record:
            links = map(self._survivors.link_in_job, best_links(profile))
            self._record.add_profile(cause, seconds, links)
        return Network.from_profile(self._hosts, profile) if is_whole else None, seconds

    def _adopt(self, strategy: Strategy, reason: str) -> None:
        if strategy == self.strategy:
            return
        in_job = self._survivors.strategy_in_job(strategy)
        self._session.adopt(in_job)
        self.strategy = strategy
        self._number += 1
        if self._settings.log_level in ("trace", "debug", "info"):
            tell(f"plan {self._number}. {reason}")
        if self._record:
            self._record.add_plan(self._number, in_job, reason)
        if self._settings.save_strategy:
            try:
                save_strategy(self._settings.save_strategy, in_job, self._job)
            except (OSError, ValueError) as error:
                tell(f"the strategy was not saved: {error}")

    def _watch(self, plans_first: bool) -> None:
        try:
            if plans_first and not self._stopping.wait(_SURVEY_DELAY_SECONDS):
                self._plan_first()
            self._audit_until_the_end()
        except (HorovodInternalError, ValueError):
            # Expected only if the engine was destroyed without stopping, or has another planner.
            if not (self._session.lost_a_rank or self._stopping.is_set()):
                raise

    def _audit_until_the_end(self) -> None:
        while True:
            is_tuning = self._tuner is not None and not self._tuner.is_done
            accounts = self._session.audit(
                _AUDIT_SECONDS_WHILE_TUNING if is_tuning else _AUDIT_SECONDS
            )
            with self._lock:
                if self._record and (
                    accounts["names"] or accounts["schedules"] or accounts["transfer"]
                ):
                    self._record.add_interval(accounts)
                if accounts["is_last"]:
                    return
                # If the job ends during a survey, the next audit is the last.
                with contextlib.suppress(HorovodInternalError):
                    self._tune(accounts)
                    self._follow_links(accounts)

    def _tune(self, accounts: Accounts) -> None:
        if (tuner := self._tuner) and tuner.on_accounts(accounts):
            reason = "The autotuner " + ("chose it." if tuner.is_done else "is trying it.")
            self._adopt(tuner.tuning.applied_to(self.strategy), reason)

    def _follow_links(self, accounts: Accounts) -> None:
        # Between two hosts there is only one way.
        if self._drift is None or self._hosts <= 2 or not accounts["traffic"]:
            return
        for number, calls, total_bytes, early_bytes, seconds in accounts["traffic"]:
            if number == self._number:
                self._drift.on_traffic(calls, total_bytes, early_bytes, seconds)
        if cause := self._drift.survey_due(time.monotonic()):
            self._replan(cause)
