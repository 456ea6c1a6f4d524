"""Parquet input through tensorflow-io, which loads on TensorFlow 2.16 only."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import rows, sgd_layer

if not tf.__version__.startswith("2.16."):
    pytest.skip("tensorflow-io needs TensorFlow 2.16", allow_module_level=True)
tfio = pytest.importorskip("tensorflow_io")


def test_training_from_a_parquet_file(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    path, keys = str(tmp_path / "clicks.parquet"), [2**62, 2**62 + 1, -7, 0]
    parquet.write_table(pyarrow.table({"user": keys, "label": np.float32([1, 2, 3, 4])}), path)
    data = tfio.IODataset.from_parquet(path).map(lambda row: (row[b"user"], row[b"label"])).batch(2)
    layer = sgd_layer()
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile("sgd", "mse")
    model.fit(data, verbose=0, shuffle=False)
    assert rows(layer) == {key: [label] for label, key in enumerate(keys, 1)}
