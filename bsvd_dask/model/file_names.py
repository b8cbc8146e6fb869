"""The names in a model file, beside the field that each is stored from.

Users' files depend on the stored names, so they never change. Rename a field on the left only.
Each part has its own names in its storage.py, and docs/model-file.md describes the format.
"""

KIND = "model"
VERSION = 4
SIDES = ("user", "item")

# Keys of header.json.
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
    "event_weights": "event_weights",
    "seen_events": "seen_events",
    "missing_ids": "missing_ids",
}
DRIFT_KEY = "drift"
DRIFT = {"changed": "changed", "out_of_range": "out_of_range", "uncounted_items": "uncounted_items"}
EVENTS_KEY = "events"
EVENT_LOG = {"time_unit": "time_unit", "digests": "batches", "folded": "folded_batches"}
COUNT_UNIT = "count_unit"  # inside EVENTS_KEY: `EventTypes.unit`
FORGOTTEN_SALT = "forgotten_salt"
NUMERIC_IDS = "ids_are_numbers"  # after "user_" or "item_"

# Arrays, whose names start with "user_" or "item_": a side's ids, and the other fields of `Side`.
IDS = {"integers": "ids", "text": "id_text", "offsets": "id_offsets"}
SIDE = {
    "counts": "counts",
    "fitted_counts": "fitted_counts",
    "recent_likes": "recent_likes",
    "rated": "rated",
    "recent_events": "recent_events",
    "since": "since",
    "returned": "returned",
}
FORGOTTEN_HASHES = "forgotten_hashes"
# The pairs of `mark_seen`. Their ids are stored as a side's, after this prefix.
MARKS_PREFIX = "marks_"
MARKS = {"pairs": "marks"}
MARKS_BY_ROW = {"pairs": "user_withheld"}  # in files of 0.3.0, in the model's rows and columns
# A field that is a CSR matrix is stored as these arrays, after its own name and an underscore.
CSR_ARRAYS = {
    "indptr": "edges",
    "indices": "others",
    "data": "values",
    "times": "times",
    "types": "types",
}

# The matrices of the list model and of the features have these names instead.
MATRIX = {"indptr": "indptr", "indices": "indices", "data": "data"}
# The keys that say which task some weights are for, in both of those parts.
TASK = {"horizon": "horizon", "repeats": "repeats"}
# A part from outside the package has the key "part_NAME", and the arrays "part_NAME.FIELD".
PART_PREFIX = "part_"
