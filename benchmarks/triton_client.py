"""Times requests with tritonclient, which has an environment of its own.

It reads pickled orders, each a protocol, an address, a list of inputs and a number of seconds. For
each it writes every request's duration, the time at which it ended, and the step that answered it.
"""

import functools
import importlib
import itertools
import pickle
import sys
import time
from typing import Any


@functools.cache
def _connect(protocol: str, address: str) -> tuple[Any, Any]:
    triton = importlib.import_module(f"tritonclient.{protocol}")
    return triton, triton.InferenceServerClient(address)


def _ask(protocol: str, address: str, arrays: dict[str, Any]) -> tuple[float, float, int]:
    (triton, client), start = _connect(protocol, address), time.monotonic()
    inputs = [triton.InferInput(name, list(x.shape), "INT64") for name, x in arrays.items()]
    for each, array in zip(inputs, arrays.values(), strict=True):
        each.set_data_from_numpy(array)
    result = client.infer("model", inputs)
    result.as_numpy("output_0")
    end, answer = time.monotonic(), result.get_response()
    if protocol == "grpc":
        return end - start, end, answer.parameters["step"].int64_param
    return end - start, end, answer["parameters"]["step"]


def main() -> None:
    while sys.stdin.buffer.peek():  # type: ignore[union-attr]
        protocol, address, requests, seconds = pickle.load(sys.stdin.buffer)
        deadline, found = time.monotonic() + seconds, []
        for arrays in itertools.cycle(requests):
            found.append(_ask(protocol, address, arrays))
            if found[-1][1] > deadline:
                break
        pickle.dump(found, sys.stdout.buffer)
        sys.stdout.flush()


if __name__ == "__main__":
    main()
