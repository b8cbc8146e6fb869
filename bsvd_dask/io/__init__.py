"""Bytes to columns and back.

`read/` has a module for each format, and `write/` publishes files. Beside them is what the rest of
the package shares with them: ids, column roles, options, locations and the container of models.
"""
