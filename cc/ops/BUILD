load("//tools/bazel:config.bzl", "CUDA", "GPU_SOURCES", "SOURCES")

# Apart from the binary, so that adding the GPU kernels to it compiles none of this again.
cc_library(
    name = "cpu",
    srcs = glob(
        SOURCES,
        exclude = GPU_SOURCES,
    ),
    hdrs = glob(["*.h"]),
    linkstatic = True,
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

[cc_library(
    name = "gpu",
    srcs = glob(GPU_SOURCES),
    linkstatic = True,
    deps = [
        ":cpu",
        "//cc/core/cuda:cuda_device",
        "//cc/core/cuda:device_bags",
    ],
    alwayslink = True,
)] if CUDA else []

cc_binary(
    name = "libmxrec_ops.so",
    linkshared = True,
    visibility = ["//:__pkg__"],
    deps = [":cpu"] + ([":gpu"] if CUDA else []),
)
