# Holds the build rules; config.bzl is written by configure.py.
