"""Each folder of cc/core is a domain: one library, with its tests beside it."""

load(":config.bzl", "LINK_FLAGS", "SOURCES", "TESTS")

# Each may use only those before it.
_ORDER = [
    "//cc/core/base",
    "//cc/core/bags",
    "//cc/core/optimizers",
    "//cc/core/kernels",
    "//cc/core/pooling",
    "//cc/core/storage",
    "//cc/core/table",
    "//cc/core/training",
    "//cc/core/sharding",
    "//cc/core/cuda",
    "//cc/ops",
    "//benchmarks",
]

# Compiles sooner. The code under test keeps its own flags.
_TEST_FLAGS = ["-O1"]

def _visible_from(package):
    """Visibility for this package, those after it, and the test helpers, which have their own."""
    if package not in _ORDER:
        fail("Give {} its place in the order of tools/bazel/domain.bzl.".format(package))
    return [p + ":__pkg__" for p in _ORDER[_ORDER.index(package):] + ["//cc/core/testing"]]

def domain(name, deps = [], test_deps = []):
    """Declares a library of this folder and its subfolders, and a test for each *_test.cc there.

    Args:
      name: The folder's name.
      deps: The domains whose headers it includes.
      test_deps: The helpers in //cc/core/testing that its tests use, beside `checks`.
    """
    native.cc_library(
        name = name,
        srcs = native.glob(SOURCES, exclude = TESTS),
        hdrs = native.glob(["**/*.h"]),
        linkopts = LINK_FLAGS,
        linkstatic = True,
        visibility = _visible_from("//" + native.package_name()),
        deps = deps,
    )
    domain_tests(deps = [name] + test_deps)

def domain_tests(deps):
    """Declares a test for each *_test.cc in this folder and its subfolders."""
    for test in native.glob(TESTS, allow_empty = True):
        native.cc_test(
            name = test.removesuffix(".cc"),
            size = "small",
            timeout = "moderate",
            srcs = [test],
            copts = _TEST_FLAGS,
            deps = deps + ["//cc/core/testing:checks"],
        )

def test_helper(name, stems, needs, deps = [], copts = []):
    """Declares a library for tests, which is no way around the order of the domains.

    Args:
      name: The library's name.
      stems: Its files, each a header and perhaps a source, less their endings.
      needs: The last domain that it uses. The tests of earlier ones cannot see it.
      deps: Other helpers that it uses.
      copts: Further compiler flags.
    """
    native.cc_library(
        name = name,
        testonly = True,
        srcs = native.glob([stem + ".cc" for stem in stems], allow_empty = True),
        hdrs = [stem + ".h" for stem in stems],
        copts = _TEST_FLAGS + copts,
        linkstatic = True,
        visibility = _visible_from(needs),
        deps = deps + [needs],
    )
