"""The part of a model that comes from features of users and items, from table to score."""
