"""Choosing settings on held-out data: the metrics of lists, learning to rank, and the tuner."""
