"""Every name in a model file, beside the field that it is stored from.

Users' files depend on the stored names, so they never change. Rename a field on the left only.
docs/model-file.md describes the format.
"""

KIND = "model"
VERSION = 3
SIDES = ("user", "item")

# Keys of header.json, for fields of `Model`.
MODEL = {
    "offset": "offset",
    "mean": "mean",
    "scale": "scale",
    "bounds": "bounds",
    "centred": "centred",
    "max_product": "most_product",
}
OPTIONAL_MODEL = {
    "clip_bounds": "fences",
    "baseline_penalties": "baseline_penalties",
    "baseline_for_unknown": "baseline_for_unknown",
    "unknown_items_are_rare": "unknown_items_are_rare",
}
METHOD = "method"
TRAINING = "training"
PARAMETERS = "parameters"  # inside TRAINING: the estimator's
EPOCHS = "history"  # inside TRAINING: a list of objects with the keys below
EPOCH_REPORT = {
    "epoch": "epoch",
    "train_rmse": "train_rmse",
    "validation_rmse": "validation_rmse",
    "seconds": "seconds",
}
READING_KEY = "reading"
READING = {
    "columns": "columns",
    "width": "width",
    "layout": "layout",
    "missing": "missing",
    "encoding": "encoding",
    "skip_rows": "skip_rows",
    "skipped_data_row": "skipped_data_row",
}
TIME_BINNING_KEY = "clock"
TIME_BINNING = {
    "unit": "unit",
    "start": "start",
    "end": "end",
    "period": "period",
    "user_penalties": "ridges",
}
DRIFT_KEY = "drift"
DRIFT = {"changed": "changed", "out_of_range": "out_of_range", "uncounted_items": "uncounted_items"}

# Arrays for the fields of `Model.stored_prior`.
FACTOR_PRIOR = {
    "basis": "prior_basis",
    "penalties": "prior_penalties",
    "mean_squares": "prior_mean_squares",
    "noise": "prior_noise",
}

# Keys of header.json that start with "user_" or "item_".
NUMERIC_IDS = "ids_are_numbers"
PENALTY_KEY = "ridge"
PENALTY = {
    "per_row": "per_row",
    "per_rating": "per_rating",
    "bias_per_row": "bias_per_row",
    "bias_per_rating": "bias_per_rating",
    "count_exponent": "power",
    "has_bias": "has_bias",
    "converged": "settled",
    "prior_mean": "centre",
}

# Arrays, whose names start with "user_" or "item_", for fields of `Side`. Any other array with
# such a start is one of `Side.solver_arrays`, under the name that its solver chose.
INTEGER_IDS = "ids"
ID_TEXT = "id_text"
ID_OFFSETS = "id_offsets"
ARRAYS = {
    "factors": "factors",
    "bias": "bias",
    "baseline_bias": "baseline_bias",
    "counts": "counts",
    "svd_vectors": "picks",
    "period_bias": "periods",
    "fitted_counts": "fitted_counts",
    "recent_likes": "recent_likes",
}
# Each of these is stored as the `CSR_ARRAYS`.
MATRICES = {"time_bins": "moments", "rated": "rated", "withheld": "withheld"}
CSR_ARRAYS = {"indptr": "edges", "indices": "others", "data": "values", "times": "times"}

# The top-N model. Its numbers are in one object of header.json.
LISTS_KEY = "lists"
LISTS = {"n_changes": "changes"}
CONFIDENCE = {
    "events": "events",
    "mean": "mean",
    "scale": "scale",
    "now": "now",
    "half_life": "half_life",
}
LIST_SETTINGS = {
    "spectrum": "spectrum",
    "sparse": "sparse",
    "popularity": "popularity",
    "trend": "trend",
    "trend_half_life": "trend_half_life",
    "fallback": "fallback",
    "user_power": "user_power",
    "item_power": "item_power",
    "cold_start": "cold_start",
    "rating_weight": "rating_weight",
}
LIST_OPTIONS = {
    "rank": "asked_rank",
    "n_neighbors": "asked_neighbors",
    "half_life": "asked_half_life",
    "seed": "seed",
}
LIST_ARRAYS = {
    "vectors": "lists_vectors",
    "eigenvalues": "lists_eigenvalues",
    "counts": "lists_counts",
    "likes": "lists_likes",
    "trend": "lists_trend",
}
NEIGHBOR_ARRAYS = {
    "indptr": "lists_neighbors_indptr",
    "indices": "lists_neighbors_indices",
    "data": "lists_neighbors_data",
}
EVENTS_KEY = "events"
EVENT_LOG = {"time_unit": "time_unit", "digests": "batches"}

# A side's features. Its numbers are in the object "user_features" or "item_features" of
# header.json, and the names of its arrays start with "features_user_" or "features_item_".
FEATURES_KEY = "features"
FEATURES = {"n_changes": "changes"}
FEATURE_SPACE = {"id_column": "id_column", "unused_columns": "unused_columns"}
GROUPS_KEY = "groups"  # a list of objects with the keys below
FEATURE_GROUP = {
    "columns": "columns",
    "kind": "kind",
    "separator": "separator",
    "knots": "knots",
    "means": "means",
    "scales": "scales",
    "width": "width",
}
FEATURE_WEIGHTS = {
    "bias_ratings": "bias_ratings",
    "factor_ratings": "factor_ratings",
    "factor_directions": "factor_directions",
    "neighbors": "neighbors",
    "history": "history",
    "catalogue_sizes": "catalogue_sizes",
    "exposures": "exposures",
}
FEATURE_SPACE_ARRAYS = {"keys": "keys", "idf": "idf"}
FEATURE_MATRIX = {"indptr": "indptr", "indices": "indices", "data": "data"}
FEATURE_MAPS = {"biases": "biases", "factors": "factors", "lists": "lists"}  # each a LINEAR_MAP
LINEAR_MAP = {"mean": "mean", "coefficients": "coefficients", "explained": "explained"}

# What version 2 had in place of the top-N model, with "user_picks". See item_item/older_files.py.
VERSION_2_EIGENVALUES = "strengths"
VERSION_2_ITEM_VECTORS = "item_picks"
