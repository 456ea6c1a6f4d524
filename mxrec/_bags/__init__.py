"""Ids and bags in every form, and their reduction over an ordinary matrix."""
