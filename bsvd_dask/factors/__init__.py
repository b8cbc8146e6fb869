"""The part of a model that SGD learns: factors and biases, their methods and their updates."""
