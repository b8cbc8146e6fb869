"""A score as a sum of terms, and what is computed from one. Nothing here knows of a model."""
