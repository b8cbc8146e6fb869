"""Compiled loops: arrays in, arrays out. Nothing here knows of Dask or of ids."""
