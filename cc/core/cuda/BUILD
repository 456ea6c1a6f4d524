# The pooling of matrices on a GPU.
load("//tools/bazel:cuda.bzl", "cuda_library")
load("//tools/bazel:domain.bzl", "domain_tests")

HEADERS = glob(["*.h"])

cc_library(
    name = "device_bags",
    srcs = ["device_bags.cc"],
    hdrs = HEADERS,
    linkstatic = True,
    visibility = ["//cc/ops:__pkg__"],
    deps = [
        "//cc/core/bags",
        "//cc/core/base",
        "//cc/core/kernels",
        "//cc/core/pooling",
    ],
)

cuda_library(
    name = "cuda_device",
    src = "cuda_device.cu",
    hdrs = HEADERS + [
        "//cc/core/bags:bag_rules.h",
        "//cc/core/bags:bags.h",
        "//cc/core/base:element_types.h",
        "//cc/core/base:host_device.h",
    ],
    visibility = ["//cc/ops:__pkg__"],
)

cc_library(
    name = "emulated_device",
    testonly = True,
    srcs = ["emulated_device.cc"],
    linkstatic = True,
    deps = [":device_bags"],
)

# benchmarks/gpu compiles this itself. It is here so that a change that breaks it shows.
cc_library(
    name = "c_api",
    testonly = True,
    srcs = ["c_api.cc"],
    linkstatic = True,
    deps = [":device_bags"],
)

domain_tests(deps = [
    ":device_bags",
    ":emulated_device",
    "//cc/core/testing:bags",
])
