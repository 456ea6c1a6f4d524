# Where keys and rows lie: in RAM and, in ssd/, in files.
load("//tools/bazel:domain.bzl", "domain")

domain(
    name = "storage",
    deps = [
        "//cc/core/bags",
        "//cc/core/base",
        "//cc/core/kernels",
        "//cc/core/optimizers",
    ],
)
