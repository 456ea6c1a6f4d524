# Lookups and steps of tables that are spread over ranks. Moving the messages is left to the caller.
load("//tools/bazel:domain.bzl", "domain")

domain(
    name = "sharding",
    test_deps = ["//cc/core/testing:tables"],
    deps = [
        "//cc/core/base",
        "//cc/core/pooling",
        "//cc/core/table",
        "//cc/core/training",
    ],
)
