"""The readers: `sources.py` picks one for any input, and `formats.py` for a file."""
