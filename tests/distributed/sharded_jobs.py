"""What the ranks of sharding_test.py run. Each job also runs on one rank, on the joined batches."""

import pickle
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec import distributed
from tests.distributed import edge_jobs, recsdk_jobs
from tests.helpers import on_disk, rows, sgd_layer, step, whole_state
from tests.models import click_model

RANK, RANKS = distributed.rank_and_size()
OPTIMIZERS = {
    "sgd": lambda: keras.optimizers.SGD(0.1),
    "adagrad": lambda: keras.optimizers.Adagrad(0.1),
    "adam": lambda: keras.optimizers.Adam(0.02, epsilon=1e-3),
    "adamw": lambda: keras.optimizers.AdamW(0.02, epsilon=1e-3),
    "ftrl": lambda: keras.optimizers.Ftrl(0.1),
    "rowwise_adagrad": lambda: mxrec.optimizers.RowwiseAdagrad(0.1),
}


def own(array):
    return array[RANK * len(array) // RANKS : (RANK + 1) * len(array) // RANKS]


def many_tables(folder, static):
    """Every optimizer sharded and with is_dp, and a table for each other feature, under fit."""
    mxrec.terminate()
    mxrec.init(use_dynamic=not static)
    padding = {"padding_keys": [2, 4], "padding_keys_mask": True, "padding_keys_len": 99}
    thresholds = {"access_threshold": 4, "faae_coefficient": 2, "eviction_threshold": 20}
    arguments = {
        **{
            f"{n}_{dp}": {"optimizer": make(), "is_dp": dp}
            for n, make in OPTIMIZERS.items()
            for dp in (False, True)
        },
        "max": {"combiner": "max", "padding_idx": 0},
        "padded": padding,
        "evicting": thresholds,
        "evicting_dp": {**thresholds, "is_dp": True},
        "on_disk": on_disk(folder, 999 if static else 4) | {"send_count": 99},
    }
    common = {"combiner": "mean", "optimizer": OPTIMIZERS["adagrad"](), "send_count": 99}
    layers = {
        name: mxrec.SparseEmbedding(1 + i % 3, seed=i, name=name, **(common | changes))
        for i, (name, changes) in enumerate(arguments.items())
    }
    unpooled = mxrec.SparseEmbedding(
        2, optimizer=OPTIMIZERS["sgd"](), seed=0, name="alone", **padding
    )
    ids, times = keras.Input((3,), dtype="int64"), keras.Input((), dtype="int64")
    together = mxrec.SparseEmbeddingCollection(layers, True)(
        dict.fromkeys(layers, ids), None, times
    )
    again = keras.layers.Flatten()(unpooled(ids)), layers["adam_False"](ids + 2)
    # Rank 0 starts like the only rank does, and the others differently.
    kernel = keras.initializers.RandomNormal(stddev=0.5, seed=RANK)
    output = keras.layers.Dense(1, kernel_initializer=kernel)(
        keras.ops.concatenate([together, *again], -1)
    )
    model = keras.Model([ids, times], output)
    model.compile(
        distributed.DistributedOptimizer(keras.optimizers.SGD(0.1)), "mse", metrics=["mae"]
    )

    rng = np.random.default_rng(0)
    batches = [
        (
            (own(2 * rng.integers(0, 30, (12, 3))), own(10 * i + rng.integers(0, 9, 12))),
            own(rng.normal(size=12)),
        )
        for i in range(5)
    ]
    data = tf.data.Dataset.from_tensor_slices(
        tf.nest.map_structure(lambda *x: np.stack(x), *batches)
    )
    callbacks = [mxrec.callbacks.Distributed(), mxrec.callbacks.Evict(2)]
    history = model.fit(data, validation_data=data, verbose=0, shuffle=False, callbacks=callbacks)
    return {
        "tables": {layer.name: whole_state(layer) for layer in [*layers.values(), unpooled]},
        "dense": model.layers[-1].get_weights(),
        "history": history.history,
    }


def clipped_tables():
    """Each option that needs the whole gradient, sharded and with is_dp, under an accumulation."""
    common = {
        "combiner": "mean",
        "mask_zero": True,
        "embeddings_regularizer": keras.regularizers.L1L2(0.01, 0.05),
        "embeddings_constraint": keras.constraints.MaxNorm(0.1, axis=1),
        "seed": 1,
    }
    rate = mxrec.optimizers.ModelLearningRate(2.0)
    layers = {
        f"{clip}_{dp}": mxrec.SparseEmbedding(
            2,
            optimizer=keras.optimizers.SGD(rate, **{clip: 0.02}),
            is_dp=dp,
            name=f"{clip}_{dp}",
            **common,
        )
        for clip in ("clipvalue", "clipnorm", "global_clipnorm")
        for dp in (False, True)
    }
    ids = keras.Input((3,), dtype="int64")
    pooled = mxrec.SparseEmbeddingCollection(layers, True)(dict.fromkeys(layers, ids))
    each = keras.ops.sum(layers["clipnorm_False"](ids, combiner=None), 1)
    head = keras.layers.Dense(1, kernel_initializer=keras.initializers.RandomNormal(0, 1, seed=0))
    model = keras.Model(ids, head(keras.ops.concatenate([pooled, each], -1)))
    optimizer = keras.optimizers.SGD(0.5, global_clipnorm=0.02, gradient_accumulation_steps=2)
    model.compile(distributed.DistributedOptimizer(optimizer), "mse")
    rng = np.random.default_rng(0)
    for _ in range(4):
        model.train_on_batch(own(rng.integers(0, 9, (12, 3))), own(rng.normal(size=12)))
    return {
        "tables": {n: whole_state(layer) for n, layer in layers.items()},
        "dense": head.get_weights(),
    }


WORDS = [b"", b"ends in zero\0", *(b"word %d" % i for i in range(10))]


def strings(folder):
    """Two ranks train and save. Any other number restores."""
    layers = {dp: sgd_layer(keep_strings=True, is_dp=dp, name=str(dp)) for dp in (False, True)}
    model = mxrec.SparseEmbeddingCollection({str(dp): layer for dp, layer in layers.items()}, True)
    if RANKS == 2:
        for layer in layers.values():
            layer.table.assign(tf.constant(own(WORDS[:6])), np.ones((3, 1)))
        mxrec.save_checkpoint(model, folder / "strings")
        step(model, lambda: model(dict.fromkeys(model.features, own(WORDS[4:]))))
        mxrec.save_checkpoint(model, folder / "strings", delta=True)
    else:
        mxrec.restore_checkpoint(model, folder / "strings")
    asked = tf.constant([[WORDS[RANK], b"cold"]] * RANK, tf.string, (RANK, 2))
    return [
        (
            dict(zip(*(x.numpy().ravel() for x in layer.table.export(strings=True)), strict=True)),
            tf.function(layer.table.contains)(asked).numpy().tolist(),
        )
        for layer in layers.values()
    ]


def bounded(folder):
    """Two ranks fill and save. Any other number restores. Only `full` and the replica evict."""
    sizes = {"roomy": 60, "full": 24, "replica": 24}
    layers = {
        name: sgd_layer(
            row_dtype="bfloat16",
            when_full="lfu",
            device_vocabulary_size=size,
            is_dp=name == "replica",
            padding_idx=14,
            seed=1,
            name=name,
        )
        for name, size in sizes.items()
    }
    model = mxrec.SparseEmbeddingCollection(layers, True)
    if RANKS == 2 or folder is None:
        rng = np.random.default_rng(0)
        for number in range(40):
            ids = own(rng.integers(0, 5, 24) + number * 3)
            features = dict.fromkeys(layers, ids) | {"roomy": ids % 15}
            step(model, lambda features=features: model(features) * RANKS * 1025 / 1024)
            if folder is not None and number % 13 == 0:
                mxrec.save_checkpoint(model, folder / "bounded", delta=True)
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*least used")
            mxrec.restore_checkpoint(model, folder / "bounded")
    keys = np.arange(125)
    found = {
        name: (layer.table.usage(keys).numpy(), layer.table.lookup(keys).numpy().ravel())
        for name, layer in layers.items()
    }
    with pytest.raises(tf.errors.InvalidArgumentError, match="cannot shrink to -1"):
        layers["full"].table.shrink(tf.constant(-1))
    layers["full"].table.shrink(7)
    return found, int(layers["full"].table.size())


def same_key_on_two_ranks():
    layer = sgd_layer()
    step(layer, lambda: layer([[0, 1, 1, 3, 3], [0, 1, 2, 2, 3]][RANK]))
    return layer.table.lookup(range(4)).numpy().ravel().tolist()


def uneven_batches():
    """Rank 0 has three batches, and each later rank one fewer. Key 7 is one rank's to own."""
    layer = sgd_layer(combiner="sum")
    ids = keras.Input((None,), dtype="int64", ragged=True)
    model = keras.Model(
        ids, keras.layers.Dense(1, kernel_initializer="ones", trainable=False)(layer(ids))
    )
    numbers = tf.data.Dataset.range(10 * RANK, 10 * RANK + 3).filter(lambda n: n % 10 < 3 - RANK)
    data = distributed.join(
        numbers.map(lambda n: (tf.RaggedTensor.from_tensor([[n + 100]]), [[0.5]]))
    )
    model.compile(
        "sgd", "mse", metrics=[keras.metrics.MeanMetricWrapper(lambda y, _: y * RANK, name="rank")]
    )
    model.fit(data, verbose=0, shuffle=False, callbacks=[mxrec.callbacks.Distributed()])
    result = model.evaluate(
        data, verbose=0, callbacks=[mxrec.callbacks.Distributed()], return_dict=True
    )
    step(layer, lambda: layer(np.full((RANK, 1), 7)))
    return rows(layer), result["rank"]


def overflow_on_one_rank():
    layer, weight = sgd_layer(), keras.Variable(np.float32(0))
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), initial_scale=8.0)
    optimizer, variables = distributed.DistributedOptimizer(optimizer), [*layer.weights, weight]

    @tf.function
    def train(factor):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(factor * tf.reduce_sum(layer([1])) + weight)
        optimizer.apply(tape.gradient(loss, variables), variables)

    for factor in (np.inf if RANK == 1 else 1.0, 1.0):
        train(tf.constant(factor))
    step(layer, lambda: (np.nan if RANK == 1 else 1.0) * layer([1]))
    return float(layer([1])[0, 0]), float(weight.numpy()), float(optimizer.dynamic_scale.numpy())


def nested_lookups():
    """Nothing but the exchanges' own order keeps these apart."""
    first, second, optimizer = sgd_layer(), sgd_layer(), keras.optimizers.SGD()
    inner = tf.function(lambda: second([2], training=True))
    both = mxrec.SparseEmbeddingCollection({"a": first, "b": second})

    def loss():
        return (
            inner()
            + tf.cond(tf.constant(True), lambda: first([1], training=True), inner)
            + second([2])
            + first([1])
        )

    train = tf.function(lambda: step(both, loss, optimizer))
    for _ in range(20):
        train()
    return float(first([1])[0, 0]), float(second([2])[0, 0])


def direct_access():
    layer, copied = sgd_layer(), sgd_layer(is_dp=True)
    for each in (layer, copied):
        keys = np.arange(3000)[RANK::RANKS] * 2**20
        each.table.assign(keys, keys[:, None] / 2**20)
        each.table.remove([0] * (RANK == 0))
    seeded = mxrec.SparseEmbedding(1, is_dp=True)([1], training=True)
    snapshot = layer.get_weights()
    step(layer, lambda: layer([2**20]))
    layer.set_weights(snapshot)
    looked_up = layer.table.lookup([0, 2**20, 2**21]).numpy().ravel().tolist()
    return int(layer.table.size()), int(copied.table.size()), looked_up, float(seeded[0, 0])


def refusals(folder):
    model = keras.Sequential([keras.Input((), dtype="int64"), sgd_layer(), keras.layers.Dense(1)])
    data = np.arange(4), np.ones(4)
    for save in (
        lambda: model.save(folder / f"{RANK}.keras"),
        lambda: model.save_weights(folder / f"{RANK}.weights.h5"),
        lambda: tf.train.Checkpoint(model=model).write(str(folder / str(RANK))),
    ):
        with pytest.raises(RuntimeError, match="save_checkpoint"):
            save()
    inside = keras.optimizers.LossScaleOptimizer(distributed.DistributedOptimizer("sgd"))
    for optimizer in ("sgd", inside):
        model.compile(optimizer, "mse")
        with pytest.raises(RuntimeError, match="DistributedOptimizer last of all"):
            model.fit(*data, verbose=0, callbacks=[mxrec.callbacks.Distributed()])
    model.layers[1].bias.assign([RANK])
    model.compile(distributed.DistributedOptimizer("sgd"), "mse")
    with pytest.raises(RuntimeError, match=r"bias.*differ between ranks"):
        model.train_on_batch(*data)
    for write in (mxrec.save_checkpoint, mxrec.export_model):
        with pytest.raises(RuntimeError, match="differ between ranks"):
            write(model, folder / "drifted")
    with pytest.raises(ValueError, match="dim is 1 on rank 0, but 2 on rank 1"):
        sgd_layer(1 + RANK)
    full = sgd_layer(device_vocabulary_size=RANKS)
    with pytest.raises(tf.errors.ResourceExhaustedError, match="slice of device_vocabulary_size=1"):
        step(full, lambda: full(range(99)))
    return True


def callbacks_amid_an_accumulation(folder):
    model = keras.Sequential([keras.Input((), dtype="int64"), sgd_layer()])
    model.compile(keras.optimizers.SGD(gradient_accumulation_steps=2), "mse")
    saving = mxrec.callbacks.Checkpoint(folder / "amid", every_steps=1)
    both = [saving, mxrec.callbacks.Profile(folder / "profile")]
    with pytest.warns(UserWarning, match="unfinished accumulation"):
        model.fit(np.arange(3), np.ones(3), 1, verbose=0, shuffle=False, callbacks=both)
    return mxrec.restore_checkpoint(model, folder / "amid"), model(np.arange(3)).numpy().tolist()


def saved_model():
    return click_model(0, {"access_threshold": 2, "eviction_threshold": 2})


def train_saved_model(model, numbers):
    for number in numbers:
        rng = np.random.default_rng(number)
        users = np.append(rng.integers(0, 30, 16), [-5, 0, 7, 2**40] * 2)
        inputs = {"user": own(users), "tag": own(rng.integers(0, 30, (24, 3)))}
        model.train_on_batch(inputs, own(rng.normal(size=24)))
        model.get_layer("tags").table.evict()


def state_of(model):
    tables = {name: whole_state(model.get_layer(name)) for name in ("users", "tags")}
    return {"tables": tables, "dense": model.get_layer("score").get_weights()}


def save(folder):
    model = saved_model()
    distributed.DistributedOptimizer(model.optimizer)
    with mxrec.profiler.record(folder / "trace"):
        for numbers in ([0, 1], [2], [3, 4]):
            train_saved_model(model, numbers)
            mxrec.save_checkpoint(model, folder / "checkpoints", delta=True)
    mxrec.export_model(model, folder / "served")
    saved = state_of(model)
    train_saved_model(model, [5])
    return saved, state_of(model)


def resume(folder):
    model = saved_model()
    distributed.DistributedOptimizer(model.optimizer)
    mxrec.restore_checkpoint(model, folder / "checkpoints")
    restored = state_of(model)
    train_saved_model(model, [5])
    return restored, state_of(model)


def load_one_ranks_file(folder):
    return state_of(keras.saving.load_model(folder / "whole.keras"))


def main():
    folder = Path(sys.argv[1])
    tf.config.threading.set_inter_op_parallelism_threads(1 if RANKS == 3 else 4)
    results = {static: many_tables(folder, static) for static in (False, True)}
    mxrec.terminate()
    mxrec.init(timeout=120)
    jobs = [uneven_batches, overflow_on_one_rank, nested_lookups, direct_access, clipped_tables]
    results |= {job.__name__: job() for job in jobs + [same_key_on_two_ranks] * (RANKS == 2)}
    jobs = (
        [refusals, callbacks_amid_an_accumulation, save, resume]
        if RANKS == 2
        else [resume, load_one_ranks_file]
    )
    results |= {job.__name__: job(folder) for job in [*jobs, strings, bounded]}
    results |= {job.__name__: job() for job in edge_jobs.JOBS}
    if RANKS == 2:
        results["recsdk_arguments"] = recsdk_jobs.recsdk_arguments()
    (folder / f"{RANKS}-{RANK}").write_bytes(pickle.dumps(results))
