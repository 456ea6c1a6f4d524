# Errors, hashing, memory and threads. Nothing here knows of embeddings.
load("//tools/bazel:domain.bzl", "domain")

domain(
    name = "base",
)
