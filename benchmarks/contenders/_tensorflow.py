"""What the three TensorFlow contenders share."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.workloads import TRAFFIC_STEPS, A, B, C, Traffic, Workload

CLICK_STEPS = 48


def use_threads(count: int) -> None:
    tf.config.threading.set_intra_op_parallelism_threads(count)
    tf.config.threading.set_inter_op_parallelism_threads(count)


def names_of(features: int) -> list[str]:
    return [f"f{i:02}" for i in range(features)]


def inference(layer: Any) -> Callable[[Any], tf.Tensor]:
    # Given the layer itself, tf.function would fill in its optional arguments on every call.
    return tf.function(lambda ids: layer(ids))


def training_step(
    workload: Workload | Traffic, forward: Callable[[Any], tf.Tensor], layer: Any, optimizer: Any
) -> Callable[[Any], tf.Tensor]:
    upstream = tf.constant(workload.upstream())

    @tf.function
    def call(ids: Any) -> tf.Tensor:
        with tf.GradientTape() as tape:
            output = forward(ids)
        variables = layer.trainable_variables
        gradients = tape.gradient(output, variables, upstream)
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
        return output

    return call


def call_times(
    call: Callable[[Any], Any], inputs: Iterable[Any], before: Callable[[], None] = lambda: None
) -> list[float]:
    """The milliseconds of the call on each input. `before` is not timed."""
    times = []
    for each in inputs:
        before()
        start = time.perf_counter()
        call(each)
        times.append(1e3 * (time.perf_counter() - start))
    return times


def filling_times(call: Callable[[Any], Any], size: Callable[[], Any], shrink: int) -> list[float]:
    """The milliseconds of each step that trains A's keys into an empty table."""
    keys = A.keys[: A.rows // shrink]
    # The first batch, of one key, traces the step.
    batches = np.resize(keys, (-(-len(keys) // (A.bags * A.width)), A.bags, A.width))
    times = call_times(call, map(tf.constant, [np.zeros_like(batches[0]), *batches]))
    np.testing.assert_equal(int(size()), len(keys) + 1, "the table lacks keys")
    return times[1:]


def traffic_time(
    embed: Callable[[list[Workload]], tuple[Any, Callable[[], int]]], optimizer: Any, shrink: int
) -> float:
    """The mean milliseconds of a step on workload C.

    `embed` gives a layer that joins a dict of features from filled tables, and a count of its keys.
    """
    traffic = dataclasses.replace(C, largest=C.largest // shrink)
    layer, size = embed(traffic.tables)
    call = training_step(traffic, lambda ids: layer(ids, training=True), layer, optimizer)
    batches, new = traffic.batches(TRAFFIC_STEPS)
    inputs = [dict(zip(names_of(len(b)), map(tf.constant, b), strict=True)) for b in batches]
    times = call_times(call, inputs)
    np.testing.assert_equal(size(), sum(table.rows for table in traffic.tables) + new)
    return statistics.mean(times[TRAFFIC_STEPS // 6 :])


def click_model_fit(
    keras: Any,
    embed: Callable[[Workload, dict[str, Any]], Any],
    optimizer: Any,
    shrink: int,
    *,
    hashed: bool = True,
    share: tuple[int, int] = (0, 1),
    callbacks: list[Any] | None = None,
) -> Callable[[], float]:
    """Returns a function that fits one epoch on workload B, and gives the milliseconds a step.

    The clock starts after the epoch's first step, which leaves out fit's own start. `embed` joins
    the features' rows, from tables that hold every key. `share` picks this rank's batches.
    """
    workload = dataclasses.replace(B, rows=B.rows // shrink)
    names = names_of(B.tables)
    inputs = {name: keras.Input((), dtype="int64", name=name) for name in names}
    hidden = embed(workload, inputs)
    for units in (256, 128):
        hidden = keras.layers.Dense(units, "relu")(hidden)
    model = keras.Model(inputs, keras.layers.Dense(1, "sigmoid")(hidden))
    model.compile(optimizer, "binary_crossentropy")
    rows = workload.batches("zipf", CLICK_STEPS * share[1])[share[0] :: share[1], ..., 0]
    ids = workload.keys[rows] if hashed else rows
    features = {name: ids[:, i] for i, name in enumerate(names)}
    data = tf.data.Dataset.from_tensor_slices((features, (rows[:, 0] % 2).astype(np.float32)))

    def fit() -> float:
        ends: list[float] = []
        clock = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: ends.append(time.perf_counter())
        )
        model.fit(data, verbose=0, shuffle=False, callbacks=[*(callbacks or []), clock])
        return 1e3 * (ends[-1] - ends[0]) / (len(ends) - 1)

    fit()  # to warm up
    return fit
