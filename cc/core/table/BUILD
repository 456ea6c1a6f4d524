# One table: lookups, steps, admission, eviction, and saving in whole or as deltas.
load("//tools/bazel:domain.bzl", "domain")

domain(
    name = "table",
    test_deps = [
        "//cc/core/testing:every_way",
        "//cc/core/testing:tables",
    ],
    deps = [
        "//cc/core/bags",
        "//cc/core/base",
        "//cc/core/kernels",
        "//cc/core/optimizers",
        "//cc/core/pooling",
        "//cc/core/storage",
    ],
)
