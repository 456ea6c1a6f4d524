workspace(name = "mxrec")

local_repository(
    name = "rules_cc",
    path = "tools/bazel/rules_cc",
)

load("//tools/bazel:tensorflow.bzl", "installed_tensorflow")

installed_tensorflow(name = "tensorflow")
