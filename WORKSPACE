workspace(name = "mxrec")

local_repository(
    name = "rules_cc",
    path = "tools/bazel/rules_cc",
)

load("//tools/bazel:googletest.bzl", "installed_googletest")
load("//tools/bazel:tensorflow.bzl", "installed_tensorflow")

installed_googletest(name = "googletest")

installed_tensorflow(name = "tensorflow")
