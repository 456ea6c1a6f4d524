# The hot loops, compiled for each instruction set. The tests of pooling, storage and table run
# them under every set.
load("//tools/bazel:domain.bzl", "domain")

domain(
    name = "kernels",
    deps = [
        "//cc/core/bags",
        "//cc/core/base",
        "//cc/core/optimizers",
    ],
)
