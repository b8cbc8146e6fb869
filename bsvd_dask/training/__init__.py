"""Methods as data, the sweep of waves, and the loop over epochs."""
