# What `configure.py --cuda` adds to the op library.
load("//tools/bazel:config.bzl", "CUDA")

[cc_library(
    name = "gpu",
    srcs = glob(
        ["*.cc"],
        exclude = ["emulated_gpu.cc"],
    ),
    hdrs = glob(["*.h"]),
    linkstatic = True,
    visibility = ["//cc/ops:__pkg__"],
    deps = [
        "//cc/core/cuda",
        "//cc/core/cuda:cuda_device",
        "//cc/ops:cpu",
    ],
    alwayslink = True,
)] if CUDA else []

# The op library that tests/gpu loads, whose GPU tables run their kernels on the CPU.
cc_binary(
    name = "libmxrec_emulated.so",
    testonly = True,
    srcs = ["emulated_gpu.cc"],
    linkshared = True,
    visibility = ["//tests:__pkg__"],
    deps = [
        "//cc/core/cuda",
        "//cc/core/cuda:emulated_device",
        "//cc/ops:cpu",
    ],
)
