"""Bazel's built-in WORKSPACE loads this name."""

JDK_BUILD_TEMPLATE = ""
