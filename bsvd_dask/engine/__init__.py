"""Task graphs, and the runners that execute them on local threads or on a Dask cluster."""
