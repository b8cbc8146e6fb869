"""The list model: the part that is a low-rank plus a sparse item-item matrix."""
