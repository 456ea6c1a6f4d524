load("//tools/bazel:config.bzl", "CUDA", "SOURCES")

# Apart from the binary, so that adding the GPU kernels to it compiles none of this again.
cc_library(
    name = "cpu",
    srcs = glob(SOURCES),
    hdrs = glob(["*.h"]),
    linkstatic = True,
    visibility = ["//cc/ops/gpu:__pkg__"],
    deps = [
        "//cc/core/bags",
        "//cc/core/base",
        "//cc/core/kernels",
        "//cc/core/pooling",
        "//cc/core/sharding",
        "//cc/core/table",
        "//cc/core/training",
        "@tensorflow//:framework",
    ],
    alwayslink = True,
)

cc_binary(
    name = "libmxrec_ops.so",
    linkshared = True,
    visibility = ["//:__pkg__"],
    deps = [":cpu"] + (["//cc/ops/gpu"] if CUDA else []),
)
