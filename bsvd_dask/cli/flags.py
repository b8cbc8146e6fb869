"""The command-line flag for each Python parameter that an error or a warning may name."""

ROLES = ("user", "item", "rating", "timestamp")

# These are spelled as in Python, with hyphens for underscores.
_SAME_NAME = (
    "at",
    "by",
    "checkpoint_dir",
    "device",
    "diversity",
    "encoding",
    "half_life",
    "history",
    "item_features",
    "keep_ratings",
    "layout",
    "learning_rate",
    "liked",
    "lists",
    "method",
    "metric",
    "min_ratings",
    "missing",
    "per_user",
    "popularity",
    "ranking",
    "reasons",
    "skip_rows",
    "test_size",
    "unknown",
    "user_features",
)
FLAGS = {
    **{role: f"--{role}-column" for role in ROLES},
    "timestamp=False": "--timestamp-column none",
    "rating=False": "--events",
    "exclude_seen": "--include-seen",
    "exclude_items": "--exclude-item",
    "items": "--item",
    "n": "-n",
    "n_blocks": "--blocks",
    "n_epochs": "--epochs",
    "n_factors": "--factors",
    "n_jobs": "--jobs",
    "n_neighbors": "--neighbors",
    "n_trials": "--trials",
    "random_state": "--seed",
    **{name: "--" + name.replace("_", "-") for name in _SAME_NAME},
}


def with_flags(problem: Exception | str) -> str:
    """Return the text of an error or a warning, followed by the flags for its `options`."""
    flags = [FLAGS[name] for name in getattr(problem, "options", ()) if name in FLAGS]
    return f"{problem} (On the command line: {', '.join(flags)}.)" if flags else str(problem)
