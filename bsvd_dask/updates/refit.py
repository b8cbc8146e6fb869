"""The refit policy: which parts of a model a change leaves so stale that they are fitted anew.

Each part has its own limits. A part is also fitted anew when one that it was learnt from is.
"""

from bsvd_dask.model.change import Change
from bsvd_dask.model.model import Model


def plan_refit(model: Model, change: Change | None) -> dict[str, str]:
    """Return the reason for each part that must be fitted anew, by the part's name.

    `model` has the counts and the drift after `change`, which is None if no rating has changed, or
    if the ratings are not at hand.
    """
    reasons: dict[str, str] = {}
    for part in model.parts:
        inherited = next((reasons[name] for name in part.learnt_from if name in reasons), None)
        if reason := inherited or part.refit_reason(model, change):
            reasons[part.name] = reason
    return reasons
