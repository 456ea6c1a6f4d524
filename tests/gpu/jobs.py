"""What several_test.py runs in processes of their own."""

import pickle
import sys
from pathlib import Path

from tests.gpu import devices

devices.divide(512, 512)

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402

import mxrec  # noqa: E402
from mxrec._tf import gpus  # noqa: E402
from tests.gpu.models import batch, layers_of, model_on  # noqa: E402
from tests.helpers import rows, sgd_layer, step  # noqa: E402

tf.config.experimental.enable_tensor_float_32_execution(False)


def _write(name, result):
    Path(sys.argv[1], name).write_bytes(pickle.dumps(result))


def on_ranks():
    """The table `user` is whole on each rank, and `items` is sharded."""
    mxrec.init()
    rank, ranks = mxrec.distributed.rank_and_size()
    model = model_on(
        "gpu",
        optimizer=mxrec.distributed.DistributedOptimizer(keras.optimizers.SGD(0.1)),
        is_dp=True,
    )
    for seed in range(3):
        model.train_on_batch(*keras.tree.map_structure(lambda x: x[rank::ranks], batch(seed)))
    _write(f"rank {rank}", list(map(rows, layers_of(model))))


def on_two_gpus():
    with tf.device("GPU:1"):
        second = sgd_layer(placement="gpu")
    step(second, lambda: second([4, 4]))
    assert second([4]).device.endswith(gpus.usable()[1]) and rows(second) == {4: [-2]}
    with tf.distribute.MirroredStrategy(
        gpus.usable(), tf.distribute.ReductionToOneDevice()
    ).scope():
        model = model_on("gpu")
        for seed in range(3):
            model.fit(*batch(seed), batch_size=16, shuffle=False, verbose=0)
    _write("mirrored", list(map(rows, layers_of(model))))
