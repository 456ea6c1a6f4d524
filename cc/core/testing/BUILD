# Helpers for the tests, and the references ("twins") that the core is compared with.
load("//tools/bazel:domain.bzl", "test_helper")

test_helper(
    name = "pool",
    needs = "//cc/core/base",
    stems = ["thread_pool"],
)

test_helper(
    name = "data",
    needs = "//cc/core/base",
    stems = [
        "numbers",
        "random",
        "text",
    ],
)

test_helper(
    name = "checks",
    needs = "//cc/core/base",
    stems = ["checks"],
    deps = [
        ":data",
        ":pool",
        "@googletest//:gtest_main",
    ],
)

test_helper(
    name = "bags",
    needs = "//cc/core/bags",
    stems = [
        "bag_twins",
        "batch",
    ],
    deps = [":data"],
)

test_helper(
    name = "optimizer_twin",
    needs = "//cc/core/optimizers",
    stems = ["optimizer_twin"],
    deps = [":data"],
)

test_helper(
    name = "every_way",
    copts = ["-Wno-psabi"],  # for 64-byte vectors on the baseline target
    needs = "//cc/core/kernels",
    stems = ["every_way"],
    deps = [":checks"],
)

test_helper(
    name = "tables",
    needs = "//cc/core/table",
    stems = ["tables"],
    deps = [
        ":bags",
        ":optimizer_twin",
    ],
)
