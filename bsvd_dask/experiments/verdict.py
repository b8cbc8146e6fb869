"""The scores of `evaluate` in words: does the model beat its baselines, and by how much?

A difference counts only if it exceeds two standard errors of the paired comparison.
"""

from typing import NamedTuple

from bsvd_dask.tuning.metrics import STANDARD_ERRORS, Scores

_MIN_CASES = 30  # With fewer users or ratings, a standard error is itself too noisy.
_BASELINES = {
    "baseline_ndcg": "the most popular items",
    "recent_baseline_ndcg": "what was popular lately",
    "repeat_baseline_ndcg": "each user's own most frequent items",
}


class Comparison(NamedTuple):
    """One comparison with a baseline."""

    outcome: str  # "better", "worse" or "unclear"
    headline: str
    evidence: str


def _outcome(gain: float, standard_error: float | None, n_cases: float | None) -> str:
    if standard_error is None or (n_cases or 0) < _MIN_CASES:
        return "unclear"
    if abs(gain) <= STANDARD_ERRORS * standard_error:
        return "unclear"
    return "better" if gain > 0 else "worse"


def _margin(gain: float, standard_error: float | None, n_cases: float | None, cases: str) -> str:
    """Return a sentence on the gain's margin of error. `cases` is "users" or "ratings"."""
    count = f"{n_cases:,} {cases}"
    if standard_error is None or (n_cases or 0) < _MIN_CASES:
        return f"With only {count}, that may be chance."
    return (
        f"The difference is {abs(gain):.2g} ± {STANDARD_ERRORS * standard_error:.2g}, on {count}."
    )


def _about_lists(scores: Scores, n: int) -> Comparison | None:
    if (ndcg := scores.get("ndcg")) is None:
        return None
    best = max(_BASELINES, key=lambda key: scores.get(key) or 0)
    baseline, name = scores.get(best) or 0, _BASELINES[best]
    gain, error, n_users = ndcg - baseline, scores.get("ndcg_gain_error"), scores["ranked_users"]
    outcome = _outcome(gain, error, n_users)
    lists = "With repeats allowed, the lists" if "repeat_baseline_ndcg" in scores else "The lists"
    if outcome == "unclear":
        headline = f"{lists} are not clearly different from listing {name}."
    elif not baseline:
        headline = f"{lists} are better than listing {name}, which finds nothing."
    elif ndcg >= 2 * baseline:
        headline = f"{lists} are {ndcg / baseline:.1f} times as good as listing {name}."
    else:
        headline = f"{lists} are {abs(gain) / baseline:.0%} {outcome} than listing {name}."
    margin = _margin(gain, error, n_users, "users")
    return Comparison(outcome, headline, f"NDCG@{n} is {ndcg:.3f} against {baseline:.3f}. {margin}")


def _about_ratings(scores: Scores) -> Comparison | None:
    rmse, biases, mean = (scores.get(key) for key in ("rmse", "baseline_rmse", "mean_rmse"))
    if rmse is None or biases is None or mean is None:
        return None
    gain, error, n_ratings = biases - rmse, scores.get("rmse_gain_error"), scores["n_ratings"]
    outcome = _outcome(gain, error, n_ratings)
    if outcome == "better" and rmse >= mean:
        outcome, headline = "unclear", "Predicted ratings are no better than the mean rating."
    elif outcome == "worse" and not biases:
        headline = "Predicted ratings have errors, and those of biases alone have none."
    elif outcome == "unclear":
        headline = "Predicted ratings are not clearly different from those of biases alone."
    else:
        change = f"{abs(gain) / biases:.1%} {'less' if gain > 0 else 'more'}"
        headline = f"Predicted ratings have {change} error than user and item biases alone."
    evidence = f"RMSE is {rmse:#.4g} against {biases:#.4g}, and {mean:#.4g} for the mean rating."
    return Comparison(outcome, headline, f"{evidence} {_margin(gain, error, n_ratings, 'ratings')}")


def verdict(scores: Scores, n: int) -> list[Comparison]:
    """Return a comparison for the lists of length `n` and for the ratings, if each was scored."""
    return [found for found in (_about_lists(scores, n), _about_ratings(scores)) if found]
