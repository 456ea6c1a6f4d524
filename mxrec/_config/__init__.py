"""A table's arguments, checked and normalised, and the rules that its setup must meet."""
