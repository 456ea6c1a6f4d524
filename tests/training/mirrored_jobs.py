"""What mirrored_test.py runs in a process that has two logical CPU devices."""

import contextlib
import pickle
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import mxrec
from tests.helpers import whole_state

SGD = keras.optimizers.SGD
RNG = np.random.default_rng(0)
IDS, LABELS = RNG.integers(0, 12, (24, 3)) * 2**40, RNG.normal(size=(24, 1)).astype(np.float32)


class SlotsForAll(SGD):
    def build(self, variables):
        super().build(variables)
        self.spares = list(map(self.add_variable_from_reference, variables))


OPTIMIZERS = {
    "adam": lambda: keras.optimizers.Adam(0.01),
    "loss scale": lambda: keras.optimizers.LossScaleOptimizer(SGD(0.1), 1024.0, 2),
    "fixed scale": lambda: SlotsForAll(0.1, loss_scale_factor=64.0),
}
CASES = [(name, "fit") for name in OPTIMIZERS] + [("loss scale", "eager fit"), ("adam", "explicit")]


def build(optimizer, eager=False):
    rate = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
    tables = {
        "pooled": mxrec.SparseEmbedding(2, combiner="mean", seed=1, name="pooled"),
        "clipped": mxrec.SparseEmbedding(
            2,
            combiner="sum",
            optimizer=SGD(rate, clipnorm=0.1),
            access_threshold=3,
            eviction_threshold=99,
            seed=2,
            name="clipped",
        ),
    }
    ids = keras.Input((3,), dtype="int64")
    joined = mxrec.SparseEmbeddingCollection(tables, True)(dict.fromkeys(tables, ids))
    joined = keras.layers.Concatenate()([joined, tables["pooled"](ids + 2**40)])
    head = keras.layers.Dense(1, kernel_initializer=keras.initializers.RandomNormal(0, 1, seed=0))
    model = keras.Model(ids, head(joined))
    model.compile(optimizer(), "mse", run_eagerly=eager)
    return model, tables.values(), head


def own_loop(model, strategy):
    def step(ids, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(ids, training=True) - labels) ** 2) / 8
        pairs = zip(
            tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True
        )
        model.optimizer.apply_gradients(mxrec.apply_table_gradients(pairs))

    run = tf.function(lambda batch: strategy.run(step, batch))
    data = tf.data.Dataset.from_tensor_slices((IDS, LABELS)).batch(8)
    for batch in strategy.experimental_distribute_dataset(data):
        run(batch)


def trained(optimizer, loop, strategy):
    with strategy.scope() if strategy else contextlib.nullcontext():
        model, tables, head = build(OPTIMIZERS[optimizer], eager=loop == "eager fit")
    if loop == "explicit":
        own_loop(model, strategy or tf.distribute.get_strategy())
    else:
        model.fit(IDS, LABELS, 8, verbose=0, shuffle=False)
    state = {table.name: whole_state(table) for table in tables}
    return model, {"tables": state, "dense": head.get_weights()}


def copies(model, strategy, folder):
    """What the model and each of its copies predict."""
    found = [model.predict(IDS, 8, verbose=0)]
    model.save(folder / "model.keras")
    found.append(keras.saving.load_model(folder / "model.keras")(IDS).numpy())
    mxrec.save_checkpoint(model, folder / "checkpoints")
    with strategy.scope():
        restored = build(OPTIMIZERS["adam"])[0]
    mxrec.restore_checkpoint(restored, folder / "checkpoints")
    found.append(restored.predict(IDS, 8, verbose=0))
    callbacks = [
        mxrec.callbacks.Checkpoint(folder / "more", every_steps=2),
        mxrec.callbacks.TableStats(),
        mxrec.callbacks.Evict(2),
    ]
    restored.fit(IDS, LABELS, 8, verbose=0, callbacks=callbacks)
    mxrec.export_model(model, folder / "served")
    model.export(folder / "exported", verbose=False)
    loaded = [tf.saved_model.load(str(folder / name)) for name in ("served", "exported")]
    return found + [each.serve(IDS).numpy() for each in loaded]


def beside_the_twin(strategy):
    """What a table that follows, and a matrix, come to under a norm that Keras takes by replica."""
    start, found = np.random.default_rng(0).normal(size=(8, 2)).astype(np.float32), []
    for sparse in True, False:
        with strategy.scope():
            embedding = keras.layers.Embedding(8, 2, weights=[start])
            if sparse:
                embedding = mxrec.SparseEmbedding.from_embedding(embedding)
            head = keras.layers.Dense(1, kernel_initializer="ones")
            model = keras.Sequential([keras.Input((), dtype="int64"), embedding, head])
            model.compile(keras.optimizers.Adagrad(0.5, global_clipnorm=0.1), "mse")
        model.fit(np.arange(24) % 8, LABELS[:24], 8, verbose=0, shuffle=False)
        found.append([embedding(np.arange(8)).numpy(), head.kernel.numpy()])
    return found


def refusal(strategy, option):
    with strategy.scope():
        return error_of_fitting(build(lambda: SGD(**option))[0])


def refusal_of_a_sum(strategy):
    with strategy.scope():
        table = mxrec.SparseEmbedding(1, combiner="sum", all2all_gradients_op="sum_gradients")
        model = keras.Sequential([keras.Input((3,), dtype="int64"), table])
        model.compile("sgd", "mse")
        return error_of_fitting(model)


def error_of_fitting(model):
    try:
        model.fit(IDS, LABELS, 8, verbose=0)
    except ValueError as error:
        return str(error)


def main():
    folder, cpu = Path(sys.argv[1]), tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    runs = {case: trained(*case, strategy) for case in CASES}
    results = {case: state for case, (_, state) in runs.items()}
    results["copies"] = copies(runs[CASES[0]][0], strategy, folder)
    results["twin"] = beside_the_twin(strategy)
    results["gradient_accumulation_steps"] = refusal(strategy, {"gradient_accumulation_steps": 2})
    results["all2all_gradients_op"] = refusal_of_a_sum(strategy)
    (folder / "results").write_bytes(pickle.dumps(results))
