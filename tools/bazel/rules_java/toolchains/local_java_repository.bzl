"""Bazel's built-in WORKSPACE calls this. Nothing here needs a JDK."""

def local_java_repository(**_kwargs):
    pass
