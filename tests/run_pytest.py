"""Bazel's entry point for a pytest file."""

import os
import sys

import pytest

if __name__ == "__main__":
    options = ["-p", "no:cacheprovider", "--basetemp", os.environ["TEST_TMPDIR"] + "/pytest"]
    status = pytest.main([*options, *sys.argv[1:]])
    # A file that skips itself as a whole collects no test.
    sys.exit(0 if status == pytest.ExitCode.NO_TESTS_COLLECTED else status)
