"""The list model as a part of a `Model`: its arrays, and what happens to them when data changes.

score.py has its equations, and fit.py makes one.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from bsvd_dask.data.csr import CSR
from bsvd_dask.io.archive import Archive
from bsvd_dask.item_item.confidence import Confidence
from bsvd_dask.item_item.older_files import StoredUsers
from bsvd_dask.item_item.score import WeightedScore
from bsvd_dask.item_item.scorer import Content, Profiles, Scorer
from bsvd_dask.item_item.settings import ListFitOptions, Settings
from bsvd_dask.item_item.storage import read_lists, write_lists
from bsvd_dask.item_item.weights import Task, Weights
from bsvd_dask.kernels.memory import aligned_zeros
from bsvd_dask.model.change import Addition, Change, History
from bsvd_dask.model.model import Model
from bsvd_dask.model.part import Part, Stored, register
from bsvd_dask.model.rows import inverse_rows, renumber_columns, take_or_zero
from bsvd_dask.model.score_spec import ScoreSpec
from bsvd_dask.scores.terms import Term


def rests_on_one_user(matrix: CSR) -> np.ndarray:
    """Return a mask of the entries of R or F whose two items only one user's history links.

    That flag is stored in the lowest mantissa bit of the entry's float32 value.
    """
    marks: np.ndarray = matrix.data.view(np.uint32) & np.uint32(1)
    return marks.astype(bool)


class AddsContent:
    """A base class for the part that adds to the list model what the histories do not tell."""

    def content_for(self, lists: "ListModel", counts: np.ndarray) -> Content | None:
        """Return the matrices to score by. `counts` are the items' numbers of users."""
        return None

    def add_to_profiles(self, profiles: Profiles, users: np.ndarray) -> Profiles:
        """Return the `profiles` of the users at these rows, with what else is known of them."""
        return profiles


@register
@dataclass(frozen=True)
class ListModel(Part):
    """The fitted arrays, with a row for each item in the order of their ids. It is immutable."""

    name = "lists"
    order = 1
    runs_on_gpu = True

    vectors: np.ndarray  # V: float32 (n_items, rank), padded with zeros to whole SIMD vectors
    eigenvalues: np.ndarray  # e: float32 (rank,), descending; 0 for a column of zeros
    neighbors: CSR  # R
    transitions: CSR  # F. It has no entries if the events have no order
    counts: np.ndarray  # float32: n_i, as it was when the item's rows of V and R were computed
    likes: np.ndarray  # float32: the number of users who like each item
    trends: np.ndarray  # float32 (n_items, n_trends); see trends.py
    repeat_rates: np.ndarray  # float32; likewise
    confidence: Confidence
    settings: Settings
    weights: Mapping[Task, Weights]  # It has at least the tasks "ahead" and "unknown".
    trend_half_life: float | None = None  # in seconds, for the slowest trend and `Weighting.YOUNG`
    fitted_until: float | None = None  # `confidence.now`, as it was at the fit
    options: ListFitOptions = ListFitOptions()  # noqa: RUF009
    n_neighbors: int = 0  # the entries in a row of R, as given or as the fit chose
    n_changes: float = 0  # the pairs that were added, changed or removed since V was computed
    stored_users: StoredUsers | None = None  # from an older file, until the next fit

    @classmethod
    def untrained(cls, n_items: int, confidence: Confidence, options: ListFitOptions) -> Self:
        """Return a model with no counts, matrices or weights, for a fit to fill in."""
        return cls(
            vectors=np.empty((n_items, 0), np.float32),
            eigenvalues=np.empty(0, np.float32),
            neighbors=CSR.empty(n_items),
            transitions=CSR.empty(n_items),
            counts=np.zeros(n_items, np.float32),
            likes=np.zeros(n_items, np.float32),
            trends=np.empty((n_items, 0), np.float32),
            repeat_rates=np.ones(n_items, np.float32),
            confidence=confidence,
            settings=Settings(),
            weights={},
            options=options,
        )

    @property
    def knows_order(self) -> bool:
        """Whether it can rank for a user's next event."""
        return Task("next") in self.weights

    @cached_property
    def relative_eigenvalues(self) -> np.ndarray:
        """e / e_last, where e_last is the smallest eigenvalue that is not zero."""
        return np.asarray(
            self.eigenvalues / self.eigenvalues[self.eigenvalues > 0].min(initial=np.inf)
        )

    # Scores

    def task_for(self, spec: ScoreSpec) -> Task:
        """Return the task of a score or, if that has no weights, the nearest one that has."""
        horizon = spec.horizon if spec.known else "unknown"
        tasks = [Task(horizon), Task()]
        if spec.repeats and spec.known:
            tasks = [Task(horizon, repeats=True), Task(repeats=True), *tasks]
        return next(task for task in tasks if task in self.weights)

    def weights_for(self, spec: ScoreSpec) -> Weights:
        """Return the weights of a score."""
        weights = self.weights[self.task_for(spec)]
        return weights.without_trends() if spec.horizon == "timeless" else weights

    def scorer(self, model: Model) -> Scorer:
        """Return what the scores are made of, with any content that `model` adds."""

        def build() -> Scorer:
            content = model.get(AddsContent)
            return Scorer(
                self, None if content is None else content.content_for(self, model.items.counts)
            )

        return model.items.cache.get("scorer", build)

    def score(self, model: Model, spec: ScoreSpec) -> WeightedScore:
        """Return the list score that `spec` asks for."""

        def build() -> WeightedScore:
            scorer, task = self.scorer(model), self.task_for(spec)
            by_task = {} if scorer.content is None else scorer.content.weights
            of_content = by_task.get(task, by_task.get(Task()))
            weights = self.weights_for(spec).steered(spec.popularity)
            return WeightedScore(scorer, weights, of_content)

        return model.cache_for(spec).get("lists", build)

    def terms(
        self, model: Model, spec: ScoreSpec, users: np.ndarray, histories: CSR
    ) -> Sequence[Term]:
        score = self.score(model, spec)
        if not spec.known:
            return score.terms_without_history
        terms = score.terms(with_content(model, score.profiles(histories), users))
        if self.stored_users is not None:
            self.stored_users.take(users).overwrite(terms, self.eigenvalues)
        return terms

    # Changes. What learns is imported on first use, because a fitted model needs no Dask.

    def renumbered(self, axis: int, old_rows: np.ndarray) -> Self:
        if axis == 0:
            stored = self.stored_users
            return self if stored is None else replace(self, stored_users=stored.take(old_rows))
        new_rows = inverse_rows(old_rows, len(self.counts))
        vectors = aligned_zeros(len(old_rows), len(self.eigenvalues))
        self.vectors.take(old_rows, axis=0, out=vectors, mode="clip")
        vectors[old_rows < 0] = 0
        trends, repeat_rates = self.trends[old_rows], self.repeat_rates[old_rows]
        trends[old_rows < 0] = repeat_rates[old_rows < 0] = 1
        return replace(
            self,
            vectors=vectors,
            neighbors=renumber_columns(self.neighbors.take(old_rows), new_rows),
            transitions=renumber_columns(self.transitions.take(old_rows), new_rows),
            counts=take_or_zero(self.counts, old_rows),
            likes=take_or_zero(self.likes, old_rows),
            trends=trends,
            repeat_rates=repeat_rates,
        )

    def refit_reason(self, model: Model, change: Change | None) -> str | None:
        from bsvd_dask.item_item.update import refit_reason

        return None if change is None else refit_reason(model, change)

    def update(self, model: Model, change: Change) -> Model:
        from bsvd_dask.item_item.update import update_lists

        return model.with_part(update_lists(self, change))

    def refit(self, model: Model, change: Change | None, history: History) -> Model:
        from bsvd_dask.item_item.fit import fit_lists

        assert change is not None
        confidence = self.confidence._replace(now=None, half_life=None)
        fitted = fit_lists(change.by_user, confidence, self.options, repeated=change.repeated())
        return model.with_part(fitted)

    def fold_in(self, model: Model, addition: Addition) -> Model:
        from bsvd_dask.item_item.update import fold_into_lists

        return fold_into_lists(model, addition.by_user, addition.runner)

    # The model file

    def without_histories(self) -> Self:
        # The vector of an item that has one user is a sum over that user's history.
        vectors = aligned_zeros(*self.vectors.shape)
        np.copyto(vectors, self.vectors, where=self.counts[:, None] > 1)
        neighbors, transitions = (
            matrix.where(~rests_on_one_user(matrix))
            for matrix in (self.neighbors, self.transitions)
        )
        return replace(
            self, vectors=vectors, neighbors=neighbors, transitions=transitions, stored_users=None
        )

    def stored(self) -> Stored:
        return write_lists(self)

    @classmethod
    def read(cls, archive: Archive, model: Model) -> Self | None:
        found = read_lists(archive, model)
        return None if found is None else cls(**found)


def with_content(model: Model, profiles: Profiles, users: np.ndarray) -> Profiles:
    """Return the `profiles` of the model's rows `users`, with what its other parts add."""
    content = model.get(AddsContent)
    return profiles if content is None else content.add_to_profiles(profiles, users)


def present_of(model: Model) -> float | None:
    """Return the time, in seconds, from which the age of the model's events is counted, if any."""
    lists = model.get(ListModel)
    return None if lists is None else lists.confidence.now
