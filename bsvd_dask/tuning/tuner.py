"""The trial loop of every search for settings on held-out data.

A search supplies the candidates, and a function that scores one. The candidates may be a grid, or
the draws of a sampler that learns from the trials so far.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

S = TypeVar("S")


@dataclass(frozen=True, slots=True)
class Trial(Generic[S]):
    """The outcome of trying some settings."""

    number: int  # counted from 0
    settings: S
    score: float  # greater is better
    state: str  # "complete", or why the trial was stopped
    seconds: float

    @property
    def is_complete(self) -> bool:
        """Whether the trial ran to its end."""
        return self.state == "complete"


class TrialStoppedError(Exception):
    """Raised by a scoring function to end a trial early. Such a trial beats no other."""

    def __init__(self, state: str, score: float) -> None:
        super().__init__(state)
        self.state, self.score = state, score


class Tuner(Generic[S]):
    """Runs trials, and keeps track of the best. Of equally good trials, the earliest wins.

    There are at most `n_trials`. The first always runs, and no other starts later than `timeout`
    seconds from now.
    """

    best: Trial[S]  # set by the first trial

    def __init__(self, n_trials: int | None = None, timeout: float | None = None) -> None:
        self.trials: list[Trial[S]] = []
        self.n_trials = n_trials
        self._deadline = None if timeout is None else time.perf_counter() + timeout

    def run(self, candidates: Iterable[S], score: Callable[[S], float]) -> Trial[S]:
        """Try the `candidates` in turn, and return the best trial of this and all earlier runs.

        A candidate is drawn only after the one before it has been recorded in `trials`.
        """
        for settings in candidates:
            began = time.perf_counter()
            is_late = self._deadline is not None and began > self._deadline
            if self.trials and (is_late or len(self.trials) == self.n_trials):
                break
            try:
                value, state = score(settings), "complete"
            except TrialStoppedError as stop:
                value, state = stop.score, stop.state
            trial = Trial(len(self.trials), settings, value, state, time.perf_counter() - began)
            if not self.trials or self._beats_best(trial):
                self.best = trial
            self.trials.append(trial)
        return self.best

    def _beats_best(self, trial: Trial[S]) -> bool:
        return trial.is_complete and (not self.best.is_complete or trial.score > self.best.score)
