# Bags and tables on a GPU.
load("//tools/bazel:config.bzl", "TESTS")
load("//tools/bazel:cuda.bzl", "cuda_library")
load("//tools/bazel:domain.bzl", "domain_tests")

package(default_visibility = [
    "//cc/core/testing:__pkg__",
    "//cc/ops/gpu:__pkg__",
])

HEADERS = glob(["*.h"])

# It needs one of the two devices below.
cc_library(
    name = "cuda",
    srcs = glob(
        ["*.cc"],
        exclude = TESTS + [
            "c_api.cc",
            "emulated_device.cc",
        ],
    ),
    hdrs = HEADERS,
    linkstatic = True,
    deps = [
        "//cc/core/bags",
        "//cc/core/base",
        "//cc/core/kernels",
        "//cc/core/optimizers",
        "//cc/core/pooling",
        "//cc/core/storage",
        "//cc/core/table",
    ],
)

cuda_library(
    name = "cuda_device",
    src = "cuda_device.cu",
    hdrs = HEADERS + [
        "//cc/core/bags:headers",
        "//cc/core/base:headers",
        "//cc/core/optimizers:headers",
        "//cc/core/table:headers",
    ],
)

cc_library(
    name = "emulated_device",
    testonly = True,
    srcs = ["emulated_device.cc"],
    linkstatic = True,
    deps = [":cuda"],
)

# benchmarks/gpu compiles this itself. It is here so that a change that breaks it shows.
cc_library(
    name = "c_api",
    testonly = True,
    srcs = ["c_api.cc"],
    linkstatic = True,
    deps = [":cuda"],
)

# benchmarks/gpu runs the same tests on a real GPU.
domain_tests(deps = [
    ":cuda",
    ":emulated_device",
    "//cc/core/testing:on_device",
    "//cc/core/testing:tables",
    "//cc/core/training",
])
