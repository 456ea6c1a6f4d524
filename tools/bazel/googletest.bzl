"""Exposes the GoogleTest that tools/get_bazel.py installed as @googletest//:gtest_main."""

load(":config.bzl", "GOOGLETEST")

_BUILD = """
cc_library(
    name = "gtest_main",
    testonly = True,
    srcs = glob(["lib*.so.*"]),
    hdrs = glob(["include/**"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
"""

def _installed_googletest(ctx):
    prefix = ctx.path(GOOGLETEST)
    if not prefix.get_child(".complete").exists:
        fail("GoogleTest is not installed. Run `.venv/bin/python -m tools.get_bazel .venv/bin/bazel`.")
    ctx.symlink(prefix.get_child("include/gtest"), "include/gtest")

    # The prefix also has conda-forge's libstdc++. The tests must use the compiler's own instead.
    for library in prefix.get_child("lib").readdir():
        if library.basename.startswith(("libgtest.so.", "libgtest_main.so.")):
            ctx.symlink(library, library.basename)
    ctx.file("BUILD", _BUILD)

installed_googletest = repository_rule(implementation = _installed_googletest, local = True)
