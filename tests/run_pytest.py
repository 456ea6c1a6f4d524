"""Bazel's entry point for pytest files."""

import os
import sys

import pytest

if __name__ == "__main__":
    options = ["-p", "no:cacheprovider", "--basetemp", os.environ["TEST_TMPDIR"] + "/pytest"]
    status = pytest.main([*options, "-m", "not slow", *sys.argv[1:]])
    # Files that skip themselves as a whole collect no test.
    sys.exit(0 if status == pytest.ExitCode.NO_TESTS_COLLECTED else status)
