"""Decides which saved weight belongs to which part of a model, for every kind of file."""
