"""Choosing settings on held-out data: the metrics of lists, and the one tuner."""
