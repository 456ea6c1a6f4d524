load("//tools/bazel:config.bzl", "SOURCES")

cc_binary(
    name = "libmxrec_ops.so",
    srcs = glob(SOURCES + ["*.h"]),
    linkshared = True,
    visibility = ["//:__pkg__"],
    deps = [
        "//cc/core",
        "@tensorflow//:framework",
    ],
)
