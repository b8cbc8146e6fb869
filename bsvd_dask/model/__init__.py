"""A fitted model as plain NumPy arrays. Nothing here imports Dask or scikit-learn."""
