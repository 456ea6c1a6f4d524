"""Runs first in every process of the tests."""

import gc

# By default, collections take a quarter of the time that importing TensorFlow does.
gc.set_threshold(200_000)
