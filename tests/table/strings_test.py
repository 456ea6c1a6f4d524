"""`keep_strings`, against a dict."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import as_kind, eager_and_traced, on_disk, sgd_layer, step
from tests.layers.copies_test import CARRY

WORDS = [b"", b"a", "é".encode(), b"ends in zeros\0\0", b"\xff\xfe", b"long " * 999]


def keeping(**arguments):
    return sgd_layer(keep_strings=True, name="items", **arguments)


def by_string(layer):
    strings, values = layer.table.export(strings=True)
    return dict(zip(strings.numpy(), values.numpy()[:, 0].tolist(), strict=True))


@keras.saving.register_keras_serializable("tests")
def unit_gradient(_, predicted):
    return predicted


def model_of(layer, **optimizer_arguments):
    model = keras.Sequential([keras.Input((), dtype="string"), layer], name="model")
    model.compile(keras.optimizers.SGD(**optimizer_arguments), unit_gradient)
    model.optimizer.build(model.trainable_variables)
    return model


@eager_and_traced
@pytest.mark.parametrize("kind", ["dense", "ragged", "sparse"])
def test_trained_strings_come_back_with_their_rows(run, kind):
    layer, optimizer = keeping(combiner="sum", padding_idx="pad"), keras.optimizers.SGD()
    collection = mxrec.SparseEmbeddingCollection({"a": layer, "b": sgd_layer(), "c": layer})
    ids = as_kind(kind, [WORDS[:3], [WORDS[0], b"pad", WORDS[3]]], object)
    inputs = {"a": ids, "b": [1], "c": tf.constant([WORDS[4:]])}

    def loss():
        return sum(map(tf.reduce_sum, collection(inputs).values()))

    run(lambda: step(collection, loss, optimizer))()
    layer([["only looked up"]], training=True)
    assert by_string(layer) == dict.fromkeys(WORDS, -1) | {b"": -2}
    assert run(lambda: layer.table.export(strings=True))()[0].shape == [6]


@pytest.mark.parametrize("on_ssd", [False, True])
def test_random_histories_with_deltas_match_a_dict(tmp_path, on_ssd):
    arguments = {"access_threshold": 2, "eviction_threshold": 3} | (
        on_disk(tmp_path, 3) if on_ssd else {}
    )
    layer, rng = keeping(**arguments), np.random.default_rng(0)
    words = np.array([*WORDS, *(b"w%d" % i for i in range(30))], object)
    keys = tf.strings.to_hash_bucket_fast(words, 2**63 - 1).numpy()
    word_of = dict(zip(keys, words, strict=True))
    for _ in range(12):
        step(layer, lambda: layer(rng.choice(words, 12)))
        layer.table.assign(rng.choice(words, 1), [[5.0]])
        layer.table.remove(rng.choice(words, 2))
        layer.table.evict()
        hashed, values = layer.table.export()
        expected = dict(zip(map(word_of.get, hashed.numpy()), values.numpy()[:, 0], strict=True))
        folder = mxrec.save_checkpoint(layer, tmp_path / "c", delta=True)
        mxrec.restore_checkpoint(restored := keeping(device_vocabulary_size=len(expected)), folder)
        assert by_string(layer) == by_string(restored) == expected
    assert len(list((tmp_path / "c").iterdir())) == 12


# These clone a model of integer ids, empty the source of them, or need several layers.
UNFIT = (
    "clone_model",
    "deep_copied_variables",
    "tf_checkpoint_in_the_background",
    "sharded_weights_files",
)


@pytest.mark.parametrize("way", [way for way in CARRY if way not in UNFIT])
def test_every_copy_carries_the_strings(tmp_path, way):
    source, target = model_of(keeping()), model_of(keeping())
    source.layers[0].table.assign(WORDS, np.arange(6.0)[:, None])
    target.layers[0].table.assign(["replaced"], [[1.0]])
    copy = CARRY[way](source, target, tmp_path) or target
    assert by_string(copy.layers[0]) == dict(zip(WORDS, range(6), strict=True))


@pytest.mark.parametrize("way", ["weights_file", "tf_checkpoint", "mxrec_checkpoint"])
def test_an_unfinished_accumulation_is_saved_with_its_strings(tmp_path, way):
    source, target = (model_of(keeping(), gradient_accumulation_steps=2) for _ in range(2))
    source.train_on_batch(tf.constant(["first"]), np.zeros(1))
    CARRY[way](source, target, tmp_path)
    target.train_on_batch(tf.constant(["second"]), np.zeros(1))
    assert by_string(target.layers[0]) == {b"first": -0.5, b"second": -0.5}


@pytest.mark.parametrize(
    "way", ["set_weights", "weights_file", "tf_checkpoint", "mxrec_checkpoint"]
)
def test_a_save_without_strings_loads_and_gains_them(tmp_path, way):
    source, target = model_of(sgd_layer(name="items")), model_of(keeping())
    source.layers[0].table.assign(["a", "b"], [[1.0], [2.0]])
    CARRY[way](source, target, tmp_path)
    target.train_on_batch(tf.constant(["a"]), np.zeros(1))
    with pytest.raises(
        tf.errors.FailedPreconditionError, match="'items' has no string for 1 of its 2"
    ):
        by_string(target.layers[0])
    target.layers[0].table.assign(["b"], target(tf.constant(["b"])))
    assert by_string(target.layers[0]) == {b"a": 0, b"b": 2}


@pytest.mark.parametrize("way", ["set_weights", "weights_file", "mxrec_checkpoint"])
def test_a_table_that_keeps_no_strings_takes_just_the_rows(tmp_path, way):
    source, target = model_of(keeping()), model_of(sgd_layer(name="items"))
    source.layers[0].table.assign(["a"], [[3.0]])
    CARRY[way](source, target, tmp_path)
    assert target(tf.constant(["a"])) == 3


def test_a_file_of_many_pieces_holds_every_string(tmp_path):
    source, target = model_of(keeping()), model_of(keeping())
    words = tf.strings.as_string(tf.range(20_000), width=999)
    source.layers[0].table.assign(words, np.arange(20_000.0)[:, None])
    for way in ("weights_file", "mxrec_checkpoint"):
        target.layers[0].table.remove(words)
        CARRY[way](source, target, tmp_path)
        assert by_string(target.layers[0]) == dict(zip(words.numpy(), range(20_000), strict=True))


def test_both_exports_serve_it(tmp_path):
    model = model_of(keeping())
    model.layers[0].table.assign(["a"], [[3.0]])
    model.export(tmp_path / "keras", verbose=False)
    mxrec.export_model(model, tmp_path / "stock")
    for name in ("keras", "stock"):
        served = tf.saved_model.load(str(tmp_path / name))
        assert served.serve(tf.constant(["a", "b"])).numpy().tolist() == [[3], [0]]


def test_evicted_keys_free_their_strings():
    layer = keeping(eviction_threshold=1)
    step(layer, lambda: layer(tf.strings.as_string(tf.range(1000), width=1000)))
    full = layer.table.stats()["bytes"]
    step(layer, lambda: layer(["new"]))
    assert layer.table.evict() == 1000
    assert 1e6 < full - layer.table.stats()["bytes"] < 1.1e6


def test_a_step_that_fails_keeps_no_string():
    layer, full = keeping(), sgd_layer(device_vocabulary_size=1)
    both = mxrec.SparseEmbeddingCollection({"a": layer, "b": full}, True)
    with pytest.raises(tf.errors.ResourceExhaustedError):
        step(both, lambda: both({"a": ["x", "y"], "b": [1, 2]}))
    layer.table.assign([5], [[1.0]])
    with pytest.raises(tf.errors.FailedPreconditionError, match="no string for 1 of its 1"):
        by_string(layer)


def test_what_cannot_be_kept_is_refused():
    with pytest.raises(ValueError, match="keep_strings=True"):
        sgd_layer().table.export(strings=True)
    with pytest.raises(TypeError, match="'items' has keep_strings=True, but was given integer"):
        keeping()([1])
    with pytest.raises(ValueError, match="'items' pads with the integer 0"):
        keeping(padding_idx=0)
    layer = keeping()
    for act in (lambda s: layer.table.assign(s, [[0.0]]), lambda s: step(layer, lambda: layer(s))):
        with pytest.raises(tf.errors.InvalidArgumentError, match="up to 1048576 bytes"):
            act([b"x" * (2**20 + 1)])
    assert by_string(layer) == {}
