# Keeping gradients between the backward pass and the optimizer's step, and applying them.
load("//tools/bazel:domain.bzl", "domain")

domain(
    name = "training",
    test_deps = ["//cc/core/testing:tables"],
    deps = [
        "//cc/core/base",
        "//cc/core/kernels",
        "//cc/core/pooling",
        "//cc/core/table",
    ],
)
