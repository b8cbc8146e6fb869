"""Predictions, top-N lists, neighbours and metrics from a fitted model, on threads or a cluster."""
