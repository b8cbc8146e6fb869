"""Cross-validation, hyperparameter search, diagnostic plots and the HTML report."""
