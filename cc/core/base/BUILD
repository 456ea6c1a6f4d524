# Errors, hashing, memory and threads. Nothing here knows of embeddings.
load("//tools/bazel:domain.bzl", "domain")

domain(
    name = "base",
)

# nvcc compiles these too.
exports_files(
    [
        "element_types.h",
        "host_device.h",
    ],
    visibility = ["//cc/core/cuda:__pkg__"],
)
