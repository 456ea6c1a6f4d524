"""Loads the C++ ops."""

import tensorflow as tf

from mxrec._base import install

PATH = install.op_library()
ops = tf.load_op_library(PATH)
