"""Slots, the order of waves, and ratings as a Dask array of sparse blocks."""
