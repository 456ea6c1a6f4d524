load("//tools/bazel:config.bzl", "TESTS")
load("//tools/bazel:cuda.bzl", "cuda_library")

HEADERS = glob(["*.h"])

cc_library(
    name = "device_bags",
    srcs = ["device_bags.cc"],
    hdrs = HEADERS,
    linkstatic = True,
    visibility = ["//cc/ops:__pkg__"],
    deps = ["//cc/core"],
)

cuda_library(
    name = "cuda_device",
    src = "cuda_device.cu",
    hdrs = HEADERS + [
        "//cc/core:bag_rules.h",
        "//cc/core:bags.h",
        "//cc/core:element_types.h",
        "//cc/core:host_device.h",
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

cc_test(
    name = "device_bags_test",
    size = "small",
    timeout = "moderate",
    srcs = glob(TESTS),
    deps = [
        ":device_bags",
        ":emulated_device",
        "//cc/core",
        "//cc/core:testing",
    ],
)
