"""Task graphs, and the two places where they run: local threads or a Dask cluster."""
