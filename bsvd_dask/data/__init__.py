"""Files, frames and matrices to `Ratings`: columns, ids, repeats and splits."""
