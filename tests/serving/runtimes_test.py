"""A stock export in ONNX Runtime, OpenVINO and TFLite, in a process that cannot import mxrec."""

import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import mxrec
from tests.helpers import assert_close, run_python

pytestmark = pytest.mark.slow

CONVERTING = """
import pickle, sys
from pathlib import Path
sys.modules["mxrec"] = None
sys.path.append(sys.argv[2])
import onnxruntime, openvino, tensorflow as tf, tf2onnx.convert

found, folder = {}, Path(sys.argv[1])
for name, (ids, fits_tflite) in pickle.loads((folder / "asked").read_bytes()).items():
    path, onnx = str(folder / name), str(folder / f"{name}.onnx")
    sys.argv[1:] = "--saved-model", path, "--signature_def", "serving_default", "--output", onnx
    tf2onnx.convert.main()
    session = onnxruntime.InferenceSession(onnx)
    found[name, "onnxruntime"] = session.run(["click-rate"], {"user-id": ids})[0]
    for source in onnx, openvino.convert_model(path):
        compiled = openvino.compile_model(source, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
        found[name, "openvino", source is onnx] = compiled(ids)[0]
    if fits_tflite:
        lite = tf.lite.TFLiteConverter.from_saved_model(path, ["serving_default"]).convert()
        runner = tf.lite.Interpreter(model_content=lite).get_signature_runner()
        found[name, "tflite"] = runner(**{"user-id": ids})["click-rate"]
(folder / "found").write_bytes(pickle.dumps(found))
"""
# The shape of a sample's ids, the quantization, the layer's arguments, and whether TFLite takes it.
KINDS = {
    "one": ((), None, {}, True),
    "sequence": ((None,), None, {"mask_zero": True}, True),
    "mean": ((5,), "int8", {"combiner": "mean", "padding_idx": 0, "default_value": 0.5}, True),
    "max": ((5,), None, {"combiner": "max", "padding_idx": 0}, True),
    "any width": ((None,), None, {"combiner": "sqrtn", "padding_idx": 0}, False),
    "float16": ((), "float16", {}, False),
}


def test_other_runtimes_give_the_same_predictions(tmp_path):
    rng, asked, expected = np.random.default_rng(0), {}, {}
    for largest in 2**24, 2**63 - 1:
        keys = np.append(rng.integers(-largest, largest, 300), largest)
        for kind, (shape, quantize, arguments, fits_tflite) in KINDS.items():
            name, layer = f"{kind} {largest}", mxrec.SparseEmbedding(4, **arguments)
            layer.table.assign(keys, rng.normal(size=(len(keys), 4)))
            ids = keras.Input(shape, dtype="int64", name="user-id")
            model = keras.Model(ids, {"click-rate": keras.layers.Dense(2)(layer(ids))})
            mxrec.export_model(model, tmp_path / name, quantize=quantize)
            sample = rng.choice([*keys, *(keys[:99] - 1), *[0] * 50], [40, *[5] * len(shape)])
            asked[name] = sample, fits_tflite
            expected[name] = model(sample)["click-rate"], 0.03 if quantize else 1e-5, largest
    (tmp_path / "asked").write_bytes(pickle.dumps(asked))
    run_python(CONVERTING, tmp_path, Path(sys.prefix, "openvino"))
    found = pickle.loads((tmp_path / "found").read_bytes())
    assert len(found) == 2 * (3 * 6 + 4)
    for (name, runtime, *_), predictions in found.items():
        wanted, tolerance, largest = expected[name]
        # OpenVINO cannot compute with such ids, and must not seem to.
        if not (runtime == "openvino" and largest > 2**24 and np.isnan(predictions).all()):
            assert_close(predictions, wanted, tolerance)
