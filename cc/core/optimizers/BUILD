# The update rules, each for one row.
load("//tools/bazel:domain.bzl", "domain")

domain(
    name = "optimizers",
    test_deps = ["//cc/core/testing:optimizer_twin"],
    deps = ["//cc/core/base"],
)
