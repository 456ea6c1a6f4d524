load("//tools/bazel:config.bzl", "LINK_FLAGS", "SOURCES", "TESTS")

# nvcc compiles these too.
exports_files([
    "bag_rules.h",
    "bags.h",
    "element_types.h",
    "host_device.h",
])

cc_library(
    name = "core",
    srcs = glob(
        SOURCES,
        exclude = TESTS,
    ),
    hdrs = glob(["*.h"]),
    linkopts = LINK_FLAGS,
    linkstatic = True,
    visibility = ["//cc:__subpackages__"],
)

cc_library(
    name = "testing",
    testonly = True,
    srcs = glob(["testing/*.cc"]),
    hdrs = glob(["testing/*.h"]),
    copts = ["-Wno-psabi"],  # for 64-byte vectors on the baseline target
    linkstatic = True,
    visibility = ["//cc/core:__subpackages__"],
    deps = [":core"],
)

[cc_test(
    name = test.removesuffix(".cc"),
    size = "small",
    timeout = "moderate",
    srcs = [test],
    deps = [
        ":core",
        ":testing",
    ],
) for test in glob(TESTS)]
