"""Bazel's entry point for the Python tests."""

import os
import sys

import pytest

if __name__ == "__main__":
    options = ["-p", "no:cacheprovider", "--basetemp", os.environ["TEST_TMPDIR"] + "/pytest"]
    workers = ["--numprocesses=auto", "--maxprocesses=8", "--dist=loadfile"]
    sys.exit(pytest.main([*options, *workers, "--tb=short", "-m", "not slow", "tests"]))
