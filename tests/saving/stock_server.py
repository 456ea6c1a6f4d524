"""Calls the signatures of exports as servers do, in a process that cannot import mxrec."""

import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf


def answers(requests):
    """For each folder, signature and inputs: the outputs of each way to load and call it."""
    result = subprocess.run(
        [sys.executable, "-P", __file__],
        input=pickle.dumps(requests),
        capture_output=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr.decode()[-4000:]
    return pickle.loads(result.stdout)


def _loaded(signature, inputs):
    outputs = signature(**{name: tf.constant(value) for name, value in inputs.items()})
    return {name: tensor.numpy() for name, tensor in outputs.items()}


def _in_session(folder, name, inputs):
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], folder).signature_def[name]
        feeds = {signature.inputs[key].name: value for key, value in inputs.items()}
        return session.run({key: info.name for key, info in signature.outputs.items()}, feeds)


def _batched(signature, inputs):
    """Each sample is a request of its own thread. BatchFunction runs only once it has them all."""
    names, samples = sorted(inputs), len(next(iter(inputs.values())))
    specs = [signature.structured_input_signature[1][name] for name in names]

    @tf.function(input_signature=specs)
    def joined(*tensors):
        size = tf.shape(tensors[0])[0]
        return signature(**dict(zip(names, tensors, strict=True))), tf.fill([size], size)

    body = joined.get_concrete_function()

    @tf.function(input_signature=specs)
    def request(*tensors):
        return tf.raw_ops.BatchFunction(
            in_tensors=tensors,
            captured_tensors=body.captured_inputs,
            f=body,
            Tout=tf.nest.flatten(body.output_dtypes),
            num_batch_threads=1,
            max_batch_size=samples,
            batch_timeout_micros=60_000_000,
            shared_name=body.name.decode(),
        )

    call = request.get_concrete_function()
    parts = [[tf.constant(inputs[name][i : i + 1]) for name in names] for i in range(samples)]
    with ThreadPoolExecutor(samples) as threads:
        replies = list(threads.map(lambda tensors: call(*tensors), parts))
    flat = [np.concatenate(each) for each in zip(*replies, strict=True)]
    outputs, sizes = tf.nest.pack_sequence_as(body.structured_outputs, flat)
    assert (sizes == samples).all()
    return outputs


def main():
    sys.modules["mxrec"] = None
    results, loaded = [], {}
    for folder, name, inputs in pickle.load(sys.stdin.buffer):
        if folder not in loaded:
            loaded[folder] = tf.saved_model.load(folder)
        signature = loaded[folder].signatures[name]
        ways = {"load": _loaded(signature, inputs), "session": _in_session(folder, name, inputs)}
        if name.endswith("_batchable"):
            ways["batched"] = _batched(signature, inputs)
        results.append(ways)
    pickle.dump(results, sys.stdout.buffer)


if __name__ == "__main__":
    main()
