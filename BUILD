load("//tools/bazel:config.bzl", "OPS_LIBRARY")

package(default_visibility = ["//visibility:public"])

genrule(
    name = "ops",
    srcs = ["//cc/ops:libmxrec_ops.so"],
    outs = ["mxrec/" + OPS_LIBRARY],
    cmd = "cp $< $@",
)

py_library(
    name = "package",
    srcs = glob(["mxrec/**/*.py"]) + ["_mxrec_command.py"],
    data = [":ops"],
)

filegroup(
    name = "docs",
    srcs = glob(["docs/*"]) + [
        "CONTRIBUTING.md",
        "README.md",
    ],
)

filegroup(
    name = "examples",
    srcs = glob(["examples/*.py"]),
)

filegroup(
    name = "packaging",
    srcs = glob(["tools/*.py"]) + [
        "LICENSE",
        "MANIFEST.in",
        "configure.py",
        "pyproject.toml",
        "setup.py",
    ],
)
