# How ids divide into bags, and the arithmetic of a bag and its gradient, for CPU and GPU alike.
load("//tools/bazel:domain.bzl", "domain")

domain(
    name = "bags",
    test_deps = ["//cc/core/testing:bags"],
    deps = ["//cc/core/base"],
)

# nvcc compiles these too.
exports_files(
    [
        "bag_rules.h",
        "bags.h",
    ],
    visibility = ["//cc/core/cuda:__pkg__"],
)
