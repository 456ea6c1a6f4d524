# Reducing bags of rows to outputs, and summing the outputs' gradients by row.
load("//tools/bazel:domain.bzl", "domain")

domain(
    name = "pooling",
    test_deps = [
        "//cc/core/testing:bags",
        "//cc/core/testing:every_way",
    ],
    deps = [
        "//cc/core/bags",
        "//cc/core/base",
        "//cc/core/kernels",
    ],
)
