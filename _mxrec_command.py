"""The `mxrec` command's entry point.

It lies outside the package because it must run before TensorFlow is imported.
"""

import os


def main() -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from mxrec import _cli

    return _cli.main()
