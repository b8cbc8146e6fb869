"""Measuring one fitted model on held-out ratings, beside its baselines."""
