"""The command-line flag for each Python parameter that an error or a warning may name."""

import ast
import re
import shlex

ROLES = ("user", "item", "rating", "timestamp", "event", "position")
REPEATED = ("event_weights", "seen_events", "missing_ids")  # a flag for each entry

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
    "max_per",
    "method",
    "metric",
    "min_ratings",
    "missing",
    "per_user",
    "popularity",
    "ranking",
    "reasons",
    "session",
    "skip_rows",
    "test_size",
    "unknown",
    "user_features",
)
FLAGS = {
    **{role: f"--{role}-column" for role in ROLES},
    "timestamp=False": "--timestamp-column none",
    "event=False": "--event-column none",
    **{name: "--" + name.replace("_", "-").removesuffix("s") for name in REPEATED},
    "exclude_seen=False": "--include-seen",
    "keep_ratings=False": "--no-keep-ratings",
    "ranking=False": "--no-ranking",
    "rating=False": "--events",
    "exclude_seen": "--include-seen",
    "exclude_items": "--exclude-items",
    "items": "--items",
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

_TEXT = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_VALUE = rf"""{_TEXT}|[\[{{](?:{_TEXT}|[^'"\]}}])*[\]}}]|True|False|-?\d+(?:\.\d+)?(?:e[-+]\d+)?"""
# An option as Python spells it, with any value, and any comma that leads on to another value.
_OPTION = re.compile(rf"(?<![^\s(])(\w+)(?:(=)(?:({_VALUE})(, (?=\w+=[^\s,.]))?)?)?")


def _as_flags(name: str, value: object) -> str:
    """Return the words that give the option `name` this value, quoted for a shell."""
    flag = FLAGS[name]
    if isinstance(value, bool):
        return flag if value else FLAGS.get(f"{name}=False", f"no {flag}")
    if isinstance(value, dict):
        value = [f"{key}={entry}" for key, entry in value.items()]
    words = map(str, value if isinstance(value, list) else [value])
    return " ".join(f"{flag}{'=' if w.startswith('-') else ' '}{shlex.quote(w)}" for w in words)


def with_flags(problem: Exception | str) -> str:
    """Return the text of an error or a warning, with its `options` spelled as flags."""
    options = [option for option in getattr(problem, "options", ()) if option in FLAGS]
    names = {option.partition("=")[0] for option in options}

    def respell(match: re.Match[str]) -> str:
        name, equals, value, comma = match.groups()
        is_subject = "_" in name or match.string.startswith(f"{name} must ")
        if name not in names or not (equals or is_subject):
            return match[0]
        if value is None:
            return FLAGS[name]
        return _as_flags(name, ast.literal_eval(value)) + (" " if comma else "")

    text = _OPTION.sub(respell, str(problem))
    unnamed = [FLAGS[n] for n in options if f"{n.partition('=')[0]}=" not in str(problem)]
    if unnamed := [flag for flag in unnamed if flag not in text]:
        return f"{text} (See {', '.join(unnamed)}.)"
    return text
