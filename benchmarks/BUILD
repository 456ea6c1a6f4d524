# Suite `threads` builds and runs this.
cc_binary(
    name = "threads",
    testonly = True,
    srcs = ["threads.cc"],
    deps = [
        "//cc/core/table",
        "//cc/core/testing:pool",
    ],
)
