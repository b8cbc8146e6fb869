"""Predictions, top-N lists, neighbours and exports of a model, on threads or a cluster."""
