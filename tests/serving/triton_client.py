"""Calls a server with tritonclient, which has an environment of its own.

Its arguments are "grpc", "binary" or "json", and the address. It reads a pickled list of calls,
each a method's name and its arguments, and writes their results. With a third argument it repeats
the calls until that file exists.
"""

import importlib
import os
import pickle
import sys

from tritonclient.utils import InferenceServerException, np_to_triton_dtype

protocol, address, *stop = sys.argv[1:]
triton = importlib.import_module(f"tritonclient.{'grpc' if protocol == 'grpc' else 'http'}")
client = triton.InferenceServerClient(address)
form = {} if protocol == "grpc" else {"binary_data": protocol == "binary"}


def infer(model, arrays, outputs=None):
    inputs = [
        triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype))
        for name, x in arrays.items()
    ]
    for each, array in zip(inputs, arrays.values(), strict=True):
        each.set_data_from_numpy(array, **form)
    wanted = outputs and [triton.InferRequestedOutput(name, **form) for name in outputs]
    result = client.infer(model, inputs, outputs=wanted)
    answer = result.get_response(as_json=True) if protocol == "grpc" else result.get_response()
    step = answer.get("parameters", {}).get("step")
    step = int(step["int64_param"]) if isinstance(step, dict) else step
    return {each["name"]: result.as_numpy(each["name"]) for each in answer["outputs"]}, step


def call(method, *arguments):
    try:
        if method == "infer":
            return infer(*arguments)
        as_json = {"as_json": True} if protocol == "grpc" and "metadata" in method else {}
        return getattr(client, method)(*arguments, **as_json)
    except InferenceServerException as error:
        return f"{error.status()}: {error.message()}"


calls = pickle.load(sys.stdin.buffer)
results = [call(*each) for each in calls]
while stop and not os.path.exists(stop[0]):
    results += [call(*each) for each in calls]
pickle.dump(results, sys.stdout.buffer)
