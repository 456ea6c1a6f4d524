"""A table steps for an optimizer whose scaling and accumulation are known, and for no other."""

import functools
import gc
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers

import mxrec
from tests.helpers import assert_close, eager_and_traced, rows, run_python, sgd_layer, step

STOCK = [
    kind
    for kind in vars(optimizers).values()
    if isinstance(kind, type) and issubclass(kind, optimizers.Optimizer)
    if kind.__name__ not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
]
REFUSAL = r"(?s)able 'items'.*apply_table_gradients"


def gradients(layer, optimizer, variables=None):
    with tf.GradientTape() as tape:
        loss = optimizer.scale_loss(tf.reduce_sum(layer([1])))
    return tape.gradient(loss, variables or layer.weights)


def scaled(inner=None):
    return optimizers.LossScaleOptimizer(inner or optimizers.SGD())


@pytest.mark.parametrize("kind", STOCK, ids=lambda kind: kind.__name__)
def test_every_stock_optimizer_is_recognised(kind):
    layer, dense = sgd_layer(), keras.Variable("ones", (2, 2))
    optimizer = scaled(kind())
    optimizer.apply([*gradients(layer, optimizer), tf.ones((2, 2))], [*layer.weights, dense])
    assert rows(layer) == {1: [-1]}


@pytest.mark.parametrize("method", ["apply", "apply_gradients"])
@pytest.mark.parametrize(
    "make",
    [optimizers.SGD, scaled, lambda: optimizers.SGD(loss_scale_factor=8.0)],
    ids=["plain", "dynamic", "fixed"],
)
def test_a_method_that_is_traced_on_its_own(make, method):
    layer, optimizer = sgd_layer(), make()
    optimizer.build(layer.weights)
    if method == "apply":
        tf.function(optimizer.apply)(gradients(layer, optimizer))
    else:
        traced = tf.function(
            lambda g: optimizer.apply_gradients(zip(g, layer.weights, strict=True))
        )
        traced(gradients(layer, optimizer))
    assert rows(layer) == {1: [-1]}


@pytest.mark.skipif(not hasattr(optimizers, "MultiOptimizer"), reason="This Keras has none")
@eager_and_traced
def test_a_multi_optimizer(run):
    layer = sgd_layer()
    inner = optimizers.SGD(gradient_accumulation_steps=2)
    optimizer = scaled(optimizers.MultiOptimizer(optimizers.OptimizerMap(inner)))
    train = run(lambda: step(layer, lambda: layer([1]), optimizer))
    train(), train()
    assert rows(layer) == {1: [-1]}


class OwnRule(optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        self.assign_sub(variable, tf.sign(gradient))


class Logging(optimizers.SGD):
    def apply_gradients(self, grads_and_vars):
        self.called = True
        return super().apply_gradients(grads_and_vars)

    def apply(self, grads, *arguments, **keywords):
        self.count = len(grads)
        return super().apply(grads, *arguments, **keywords)


class Listing(optimizers.SGD):
    def apply_gradients(self, grads_and_vars):
        grads_and_vars = [(g, v) for g, v in grads_and_vars if g is not None]
        self.log = {}
        self.log["count"] = len(grads_and_vars)
        return super().apply_gradients(grads_and_vars)


class Normalising(optimizers.SGD):
    def apply(self, grads, trainable_variables=None):
        grads = [gradient / tf.norm(gradient) for gradient in grads]
        return super().apply(grads, trainable_variables)


class Clipping(optimizers.SGD):
    def apply_gradients(self, grads_and_vars):
        return super().apply_gradients((tf.clip_by_value(g, -1, 1), v) for g, v in grads_and_vars)


class ClippingInApply(optimizers.SGD):
    def apply(self, grads, trainable_variables=None):
        super().apply([tf.clip_by_value(g, -0.5, 0.5) for g in grads], trainable_variables)


class OwnScale(optimizers.SGD):
    def scale_loss(self, loss):
        return 64 * loss

    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient / 64, variable, learning_rate)


class OwnAccumulation(optimizers.SGD):
    def _backend_apply_gradients(self, grads, trainable_variables):
        pass


class Wrapper(optimizers.Optimizer):
    def __init__(self, **arguments):
        super().__init__(1.0, **arguments)
        self.inner = optimizers.SGD()

    def apply(self, grads, trainable_variables=None):
        self.inner.apply(grads, trainable_variables)


class ByHand(optimizers.SGD):
    def apply(self, grads, trainable_variables=None):
        for gradient, variable in zip(grads, trainable_variables, strict=True):
            variable.assign(variable - gradient)


def train(run, layer, optimizer):
    def once():
        optimizer.apply_gradients(zip(gradients(layer, optimizer), layer.weights, strict=True))

    run(once)()


@eager_and_traced
@pytest.mark.parametrize("make", [OwnRule, Logging, Listing, Wrapper, lambda: scaled(Logging())])
def test_an_optimizer_that_leaves_gradients_to_keras_is_followed(run, make):
    layer = sgd_layer()
    train(run, layer, make())
    assert rows(layer) == {1: [-1]}


@eager_and_traced
@pytest.mark.parametrize("make", [OwnScale, OwnAccumulation, ByHand])
def test_one_that_scales_or_accumulates_in_its_own_way_is_refused(run, make):
    layer = sgd_layer(name="items")
    with pytest.raises(ValueError, match=REFUSAL):
        train(run, layer, make())
    assert rows(layer) == {}


@eager_and_traced
@pytest.mark.parametrize("make", [Normalising, lambda: Wrapper(loss_scale_factor=4.0)])
def test_an_optimizer_that_rescales_gradients_rescales_the_rows_alike(run, make):
    layer, dense = sgd_layer(2), keras.layers.Dense(2, None, False, "zeros")
    dense.build((1, 1))

    def train_alone(each, inputs):
        optimizer = make()
        getattr(optimizer, "inner", optimizer).learning_rate = 1.0
        run(lambda: step(each, lambda: each(inputs) * [[30.0, 40.0]], optimizer))()

    train_alone(layer, tf.constant([1]))
    train_alone(dense, tf.ones((1, 1)))
    assert_close(layer([1]), dense.kernel)


@eager_and_traced
def test_an_optimizer_that_clips_values_by_hand_is_refused(run):
    layer, optimizer = sgd_layer(name="items"), Clipping(loss_scale_factor=1000.0)
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"'items'.*Set clipvalue"):
        train(run, layer, optimizer)
    assert rows(layer) == {}


@eager_and_traced
@pytest.mark.parametrize("kind", [ClippingInApply, Normalising])
def test_clipping_by_hand_inside_a_loss_scale_is_refused(run, kind):
    layer = sgd_layer(name="items")
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"'items'.*Set clip"):
        train(run, layer, optimizers.LossScaleOptimizer(kind()))
    assert rows(layer) == {}


@eager_and_traced
def test_rescaling_by_hand_inside_a_loss_scale_reaches_the_rows(run):
    class Quartering(optimizers.SGD):
        def apply(self, grads, trainable_variables=None):
            super().apply([gradient / 4 for gradient in grads], trainable_variables)

    layer, optimizer = sgd_layer(), optimizers.LossScaleOptimizer(Quartering())
    optimizer.build(layer.weights)
    run(lambda: optimizer.apply(gradients(layer, optimizer), layer.weights))()
    assert rows(layer) == {1: [-0.25]}


@pytest.mark.parametrize(("kind", "expected"), [(Logging, -2), (Listing, -2), (Normalising, -1)])
def test_a_sum_of_gradients_in_fit(kind, expected):
    layer, ids = sgd_layer(), keras.Input((), dtype="int64")
    model = keras.Model(ids, layer(ids) + layer(ids))
    model.compile(kind(), lambda _, output: output)
    model.fit(np.array([1]), np.zeros(1), verbose=0)
    assert_close(rows(layer)[1], [expected])


def test_a_model_that_a_method_drops_is_freed():
    class Job:
        def run(self):
            layer = sgd_layer()
            step(layer, functools.partial(layer, [1]))
            table = weakref.ref(layer.table)
            del layer
            gc.collect()
            return table()

    assert Job().run() is None


def test_a_setting_may_be_a_variable():
    layer = sgd_layer(optimizer=optimizers.Adam(1.0, beta_1=tf.Variable(0.9)))
    tf.function(step)(layer, lambda: layer([1]), optimizers.SGD())
    assert_close(rows(layer)[1], [-1], 1e-4)


def test_a_table_in_a_remat_scope_trains():
    with keras.RematScope(mode="full"):
        layer = sgd_layer()
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    model.compile("sgd", lambda _, output: output)
    model.fit(np.array([1]), np.zeros(1), verbose=0)
    assert rows(model.layers[0]) == {1: [-1]}


@pytest.mark.parametrize("trainable", [True, False])
def test_a_foreign_optimizer_is_noticed_at_the_next_lookup(trainable):
    layer = sgd_layer(name="items")
    (ticket,) = gradients(layer, optimizers.SGD())
    layer.trainable = trainable
    foreign = tf.compat.v1.train.GradientDescentOptimizer(0.0)
    foreign.apply_gradients([(ticket, layer.weights[0].value)])
    with pytest.raises(tf.errors.FailedPreconditionError, match=REFUSAL):
        layer([1])


@eager_and_traced
@pytest.mark.parametrize("unwrap", [lambda v: v, lambda v: v.value], ids=["keras", "tf"])
def test_tables_can_be_stepped_explicitly_beside_a_foreign_optimizer(run, unwrap):
    schedule = optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    layer, unused = sgd_layer(optimizer=optimizers.SGD(schedule)), sgd_layer()
    dense, foreign = tf.Variable(0.0), tf.compat.v1.train.GradientDescentOptimizer(1.0)
    variables = [unwrap(layer.weights[0]), dense, unwrap(unused.weights[0])]

    @run
    def once():
        with tf.GradientTape() as tape:
            loss = 8 * (layer([1]) + dense)
        pairs = zip(tape.gradient(loss, variables), variables, strict=True)
        foreign.apply_gradients(mxrec.apply_table_gradients(pairs, loss_scale=8))

    once(), once()
    assert (rows(layer), rows(unused), float(dense)) == ({1: [-1.5]}, {}, -16)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("", "trained"),
        ("Base._overwrite_variable_with_gradient = lambda *_: False", "a LossScaleOptimizer"),
        ("keras.optimizers.SGD._clip_gradients = lambda _, g: [2 * x for x in g]", "a plain step"),
    ],
    ids=["alike", "anchors are scaled", "other scaling"],
)
def test_an_unseen_keras_is_tried_once(fault, message):
    code = f"""
        import keras, mxrec
        from keras.src.optimizers.base_optimizer import BaseOptimizer as Base
        from tests.helpers import rows, sgd_layer, step
        keras.__version__ = "3.99.0"
        layer = sgd_layer(name="items")
        {fault}
        try:
            mxrec._keras.training.keras_check.require_known_habits("items")
            for _ in range(2):
                step(layer, lambda: layer([1]))
            assert rows(layer) == {{1: [-2]}}
            assert mxrec._keras.training.keras_check._fault.cache_info()[:2] == (2, 1)
            print("trained")
        except RuntimeError as error:
            print(error)
    """
    assert message in run_python(code).stdout


@eager_and_traced
def test_a_schedule_counts_as_a_dense_weights_does_under_accumulation(run):
    def sgd(**arguments):
        return optimizers.SGD(optimizers.schedules.ExponentialDecay(1.0, 1, 0.5), **arguments)

    layer, twin = sgd_layer(optimizer=sgd()), keras.layers.Embedding(2, 1, "zeros")
    twin.build()
    for each, optimizer in [
        (layer, optimizers.SGD(gradient_accumulation_steps=4)),
        (twin, sgd(gradient_accumulation_steps=4)),
    ]:
        once = run(lambda each=each, o=optimizer: step(each, lambda: each(tf.constant([1])), o))
        seen = [(once(), float(each(tf.constant([1]))[0, 0]))[1] for _ in range(12)]
        assert_close(seen[3::4], [-0.125, -0.1328, -0.1333], 1e-4)


@eager_and_traced
@pytest.mark.parametrize("owner", ["table", "model", "both"])
@pytest.mark.parametrize(
    ("names", "expected"), [(None, 0.9), (["embeddings"], 0.9), (["bias"], 0.85)], ids=str
)
def test_exclude_from_weight_decay(run, owner, names, expected):
    own = optimizers.AdamW(0.1, weight_decay=0.5)
    of_model = own if owner == "both" else optimizers.AdamW()
    layer, other = sgd_layer(optimizer=own), sgd_layer(optimizer=own)
    both = keras.Sequential([layer, other])
    for each in (layer, other):
        each.table.assign([1], [[1]])
    excluding = of_model if owner == "model" else own
    excluding.exclude_from_weight_decay(None if names else layer.weights, names)
    run(step)(both, lambda: layer([1]) + other([1]), of_model)
    assert_close([rows(layer)[1], rows(other)[1]], [[expected], [expected if names else 0.85]])


@pytest.mark.parametrize("name", ["beta_1", "weight_decay", "clipnorm"])
def test_a_setting_that_is_changed_later_is_refused(name):
    layer = sgd_layer(optimizer="adam", name="items")
    setattr(layer.table.optimizer, name, 0.5)
    with pytest.raises(ValueError, match=f"'items' has had its `{name}` changed"):
        step(layer, lambda: layer([1]))


@pytest.mark.parametrize("option", ["global_clipnorm", "clipnorm", "clipvalue"])
def test_the_models_clipping_reaches_a_table_that_sets_none_of_its_own(option):
    plain, own = sgd_layer(), sgd_layer(optimizer=optimizers.SGD(1.0, clipvalue=3.0))
    both = keras.Sequential([plain, own])
    step(both, lambda: 1000 * (plain([1]) + own([1])), optimizers.SGD(**{option: 1.0}))
    assert_close([rows(plain)[1], rows(own)[1]], [[-1], [-3]])


@eager_and_traced
def test_one_gradient_twice_in_an_accumulation_counts_twice(run):
    layer, optimizer = sgd_layer(), optimizers.SGD(gradient_accumulation_steps=3)
    tickets = gradients(layer, optimizer)
    apply = run(lambda: optimizer.apply(tickets, layer.weights))
    apply(), apply()
    step(layer, lambda: -5 * layer([1]), optimizer)
    assert_close(rows(layer)[1], [1])


def cosine_step(lookup, variables, optimizer):
    with tf.GradientTape() as tape:
        output = lookup(tf.constant([1, 2], tf.int64))
        loss = keras.losses.cosine_similarity(tf.ones((2, 3)), output)
    optimizer.apply(tape.gradient(loss, variables), variables)


@eager_and_traced
@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: layer,
        tf.function,
        lambda layer: lambda ids: tf.cond(ids[0] > 0, lambda: layer(ids), lambda: tf.ones((2, 3))),
        lambda layer: lambda ids: mxrec.SparseEmbeddingCollection({"a": layer})({"a": ids})["a"],
    ],
    ids=["plain", "nested", "cond", "collection"],
)
def test_a_recorded_lookup_reads_initial_values(run, wrap):
    layer = mxrec.SparseEmbedding(3, optimizer=optimizers.Adagrad(0.1), default_value=9)
    start = np.asarray(layer([0, 1, 2], training=True))
    twin = keras.layers.Embedding(3, 3, weights=[start])
    lookup = wrap(layer)
    optimizer = optimizers.SGD()
    run(lambda: cosine_step(lookup, layer.weights, optimizer))()
    cosine_step(twin, twin.weights, optimizers.Adagrad(0.1))
    assert_close(layer.table.lookup([1, 2]), twin.get_weights()[0][1:])
    assert_close(run(lookup)(tf.constant([7, 8], tf.int64)), np.full((2, 3), 9))


@eager_and_traced
@pytest.mark.parametrize(("training", "expected"), [(None, 1), (False, 9)])
def test_a_tape_alone_makes_a_lookup_one_of_training(run, training, expected):
    layer = sgd_layer(embeddings_initializer="ones", default_value=9)

    def read():
        with tf.GradientTape() as tape:
            output = layer([1], training=training)
        return output, len(tape.watched_variables())

    assert run(read)()[0] == expected


def test_lookups_that_no_step_follows_read_the_default(tmp_path):
    layer = sgd_layer(embeddings_initializer="ones", default_value=9)
    ids = tf.constant([[1]], tf.int64)
    assert list(tf.data.Dataset.from_tensors(ids).map(layer)) == [9]
    assert tf.vectorized_map(layer, ids) == 9
    module = tf.Module()
    module.layer = layer
    module.serve = tf.function(
        lambda ids: layer(ids), input_signature=[tf.TensorSpec.from_tensor(ids)]
    )
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    with tf.GradientTape():
        assert loaded.serve(ids) == 9


@eager_and_traced
@pytest.mark.parametrize("untrainable", [{"trainable": False}, {"is_grad": False}], ids=str)
def test_an_untrainable_table_reads_its_default_in_training_too(run, untrainable):
    arguments = {"embeddings_initializer": "ones", "default_value": 9}
    features = {
        "untrainable": sgd_layer(**arguments, **untrainable),
        "trained": sgd_layer(**arguments),
    }
    collection = mxrec.SparseEmbeddingCollection(features, concatenate=True)
    assert run(features["untrainable"])([1], training=True) == 9
    assert_close(run(collection)(dict.fromkeys(features, (1,)), training=True), [[9, 1]])


@eager_and_traced
@pytest.mark.parametrize("how", ["alone", "collection", "cond", "loop"])
def test_a_table_that_is_left_out_of_the_variables_holds_no_gradient(run, how):
    trained, left_out = sgd_layer(), sgd_layer()
    collection = mxrec.SparseEmbeddingCollection({"a": trained, "b": left_out})

    def both(ids):
        return sum(collection({"a": ids, "b": ids}).values())

    def loss(ids):
        if how == "cond":
            return tf.cond(ids[0] > 0, lambda: both(ids), lambda: tf.zeros((1, 1)))
        if how == "loop":
            start = ids[0], tf.zeros((1, 1))
            return tf.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, x + both(ids)), start)[1]
        return both(ids) if how == "collection" else trained(ids) + left_out(ids)

    optimizer = optimizers.SGD()
    once = run(lambda ids: step(trained, lambda: loss(ids), optimizer))
    for _ in range(5):
        once(tf.constant([1], tf.int64))
    assert (rows(trained), left_out.table.stats()["gradient_bytes"]) == ({1: [-5]}, 0)


@eager_and_traced
def test_a_traced_lookup_that_was_left_out_once_still_trains_later(run):
    first, second, optimizer = sgd_layer(), sgd_layer(), optimizers.SGD()
    both = tf.function(lambda: first([1]) + second([1]))
    optimizer.build([*first.weights, *second.weights])
    for layer in (first, second):
        run(step)(layer, both, optimizer)
    assert rows(first) == rows(second) == {1: [-1]}
