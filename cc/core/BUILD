load("//tools/bazel:config.bzl", "LINK_FLAGS", "SOURCES", "TESTS")

cc_library(
    name = "core",
    srcs = glob(
        SOURCES,
        exclude = TESTS,
    ),
    hdrs = glob(["*.h"]),
    linkopts = LINK_FLAGS,
    linkstatic = True,
    visibility = ["//cc/ops:__pkg__"],
)

cc_library(
    name = "testing",
    testonly = True,
    srcs = glob(["testing/*.cc"]),
    hdrs = glob(["testing/*.h"]),
    copts = ["-Wno-psabi"],  # for 64-byte vectors on the baseline target
    linkstatic = True,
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
