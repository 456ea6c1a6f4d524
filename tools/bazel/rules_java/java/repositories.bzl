"""Bazel's built-in WORKSPACE calls these. Nothing here is Java, so they fetch nothing."""

def rules_java_dependencies():
    pass

def rules_java_toolchains():
    pass
