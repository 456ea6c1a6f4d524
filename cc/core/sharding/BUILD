# Lookups and steps of tables that are spread over ranks. The caller supplies the Transport.
load("//tools/bazel:domain.bzl", "domain")

domain(
    name = "sharding",
    test_deps = ["//cc/core/testing:tables"],
    deps = [
        "//cc/core/bags",
        "//cc/core/base",
        "//cc/core/kernels",
        "//cc/core/pooling",
        "//cc/core/table",
        "//cc/core/training",
    ],
)
