"""The training methods. Each is a `Solver` (solver.py), and registry.py lists them by name."""
