"""Every name in a model file, beside the field that it is stored from.

Users' files depend on the stored names, so they never change. Rename a field on the left only.
docs/model-file.md describes the format.
"""

KIND = "model"
VERSION = 2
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
    "eigenvalues": "strengths",
    "clip_bounds": "fences",
    "baseline_penalties": "baseline_penalties",
    "baseline_for_unknown": "baseline_for_unknown",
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
    "in_last_fit": "in_last_fit",
}
MATRICES = {"time_bins": "moments", "rated": "rated"}  # each is stored as the arrays below
CSR_ARRAYS = {"indptr": "edges", "indices": "others", "data": "values", "times": "times"}
