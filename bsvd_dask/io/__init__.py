"""Bytes to columns and back: a module for each file format, column roles, ids and writers."""
