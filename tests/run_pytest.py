"""Bazel's entry point for a pytest file."""

import os
import sys

import pytest

if __name__ == "__main__":
    options = ["-p", "no:cacheprovider", "--basetemp", os.environ["TEST_TMPDIR"] + "/pytest"]
    sys.exit(pytest.main([*options, *sys.argv[1:]]))
