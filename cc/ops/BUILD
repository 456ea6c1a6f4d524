load("//tools/bazel:config.bzl", "CUDA", "GPU_SOURCES", "SOURCES")

CPU_SOURCES = glob(
    SOURCES,
    exclude = GPU_SOURCES,
)

# TensorFlow's headers take longer to compile than any file here, so all are one unit, as for pip.
genrule(
    name = "unit",
    outs = ["all_ops.cc"],
    cmd = """printf '#include "cc/ops/%s"\\n' {} > $@""".format(" ".join(CPU_SOURCES)),
)

# Apart from the binary, so that adding the GPU kernels to it compiles none of this again.
cc_library(
    name = "cpu",
    srcs = [":unit"],
    hdrs = glob(["*.h"]),
    linkstatic = True,
    textual_hdrs = CPU_SOURCES,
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
