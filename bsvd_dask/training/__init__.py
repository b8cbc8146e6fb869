"""A fit from start to end: set-up, the epoch loop, checkpoints, and incremental updates."""
