"""How far a model's ratings have moved since its last full fit."""

from typing import NamedTuple


class Drift(NamedTuple):
    """Totals over every fold-in and update since that fit. They decide when to refit."""

    # Ratings added, removed or changed. A change by less than one deviation counts in proportion.
    changed: float = 0
    out_of_range: int = 0  # new or changed ratings outside the range that the fit saw
    # Only from files of format 3: the items that were forgotten without the ratings at hand. Each
    # may have left any user's count too high by one.
    uncounted_items: int = 0

    def plus(self, changed: float, out_of_range: int = 0) -> "Drift":
        """Return these totals after further changes."""
        return self._replace(
            changed=self.changed + changed, out_of_range=self.out_of_range + out_of_range
        )
