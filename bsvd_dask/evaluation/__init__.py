"""Cross-validation, the search for settings, plots and the report."""
