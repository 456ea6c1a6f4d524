"""The `mxrec` command's entry point.

It lies outside the package because it must run before TensorFlow is imported.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator

# `import mxrec` reads this. TensorFlow takes seconds to import, and few commands need it.
without_tensorflow = False


def main() -> int:
    global without_tensorflow
    without_tensorflow = sys.argv[1:2] not in (["demo"], ["serve"])
    # Python's handlers raise exceptions, which print tracebacks and wait for a running op.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    # A file that is opened later would take the number of a closed stream, and get what is printed.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)

    # TensorFlow's libraries log as they load, before they read the level. Whoever chooses a level
    # sees those lines too.
    quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "3"
    try:
        with _stderr_discarded() if quiet else contextlib.nullcontext():
            from mxrec._cli.main import main as run
    except ImportError as error:
        print(f"mxrec: {error}", file=sys.stderr)
        return 1

    return run()


@contextlib.contextmanager
def _stderr_discarded() -> Iterator[None]:
    """Acts on the file descriptor, which is where C++ writes."""
    with open(os.devnull, "wb") as nowhere:
        original = os.dup(2)
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)
