"""Changing a fitted model: merge new ratings, and let each part learn them or be fitted anew."""
