"""A fit from start to end: the choice of a device, set-up, the epoch loop and checkpoints."""
