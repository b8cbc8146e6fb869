"""A model, what its parts must do, and its file. Nothing here imports Dask or scikit-learn."""
