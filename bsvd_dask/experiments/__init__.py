"""Work on whole estimators: cross-validation, searches for settings, plots and the report."""
