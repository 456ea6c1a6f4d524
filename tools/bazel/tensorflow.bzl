"""Exposes the installed TensorFlow that configure.py found as @tensorflow//:framework."""

load(":config.bzl", "TF_INCLUDE", "TF_LIBRARY")

_BUILD = """
cc_library(
    name = "framework",
    srcs = ["{library}"],
    hdrs = glob(["include/**"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
"""

def _installed_tensorflow(ctx):
    for entry in ctx.path(TF_INCLUDE).readdir():
        # No op needs external/, and its BUILD files would cut the glob short.
        if entry.basename != "external":
            ctx.symlink(entry, "include/" + entry.basename)
    library = ctx.path(TF_LIBRARY)
    ctx.symlink(library, library.basename)
    ctx.file("BUILD", _BUILD.format(library = library.basename))

installed_tensorflow = repository_rule(implementation = _installed_tensorflow, local = True)
