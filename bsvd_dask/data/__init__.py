"""The data set `Ratings`: encoded ids, duplicate pairs, splits, statistics and CSR matrices."""
