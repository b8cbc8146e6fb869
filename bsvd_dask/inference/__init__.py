"""A fitted model applied to any source, on threads or on a cluster."""
