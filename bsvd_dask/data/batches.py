"""Cutting rows into equal ranges, so that a job on millions of them needs bounded memory."""

from dataclasses import dataclass
from itertools import pairwise

from bsvd_dask.engine.runner import Runner, power_of_two

_ENTRIES = 2**21  # A batch has about this many entries at most. A rating is one entry.
_GPU_ENTRIES = 2**25  # Each batch uploads the items again, so a GPU gets fewer of them.
_SCORES_WORTH_A_TASK = 2**22
_SCORES_PER_RATING = 16  # Solving a row costs as much as this many scores for each of its ratings.
_MAX_BATCHES = 2**12
TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class Batches:
    """The rows 0 to `total` - 1, cut into `count` consecutive ranges.

    `count` is a power of two. The last batches may be smaller than the others, or empty.
    """

    total: int
    count: int

    @classmethod
    def of(cls, total: int, entries: float, work: float, runner: Runner) -> "Batches":
        """Choose enough batches to bound the memory of each, and to keep all threads busy.

        `entries` is the memory that all rows need together, and `work` is their number of scores.
        """
        for_memory = entries / _ENTRIES
        for_threads = min(TASKS_PER_THREAD * runner.threads(), work / _SCORES_WORTH_A_TASK)
        return cls(total, power_of_two(min(max(for_memory, for_threads), total, _MAX_BATCHES)))

    @classmethod
    def for_gpus(cls, total: int, entries: float, n_gpus: int) -> "Batches":
        """`of` for work on GPUs."""
        return cls(
            total, power_of_two(min(max(entries / _GPU_ENTRIES, n_gpus), total, _MAX_BATCHES))
        )

    @classmethod
    def for_ratings(cls, n_users: int, n_ratings: int, runner: Runner) -> "Batches":
        """Choose the batches of users in which to work on all their ratings."""
        return cls.of(n_users, n_ratings, _SCORES_PER_RATING * n_ratings, runner)

    @property
    def size(self) -> int:
        """The number of rows in a full batch."""
        return -(-self.total // self.count)

    @property
    def bounds(self) -> list[int]:
        """Batch n has the rows `bounds[n]:bounds[n + 1]`."""
        return [min(n * self.size, self.total) for n in range(self.count + 1)]

    @property
    def slices(self) -> list[slice]:
        """The rows of each batch."""
        return [slice(start, stop) for start, stop in pairwise(self.bounds)]
