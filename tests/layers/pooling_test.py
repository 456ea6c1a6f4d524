"""`mask_zero`, and the `combiner` of a call."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import (
    as_kind,
    assert_close,
    eager_and_traced,
    numbered_layer,
    on_disk,
    rows,
    sgd_layer,
    step,
)

IDS = np.array([[1, 0, 3], [2, 2, 0]])


@pytest.mark.parametrize("top", [keras.layers.GlobalAveragePooling1D, keras.layers.Flatten])
@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_mask_zero_trains_as_in_keras(top):
    """Flatten ignores the mask, so there row 0 is read and trained."""
    start = np.outer(range(1, 5), [1.0, -1.0])
    dense = keras.layers.Embedding(4, 2, mask_zero=True, weights=[start])
    layer = sgd_layer(2, mask_zero=True)
    layer.table.assign(range(4), start)
    for each in (dense, layer):
        model = keras.Sequential([keras.Input((3,), dtype="int64"), each, top()])
        model.compile(keras.optimizers.SGD(1.0), "mse")
        model.train_on_batch(IDS, np.ones(model(IDS).shape))
    assert_close(layer.table.lookup(range(4)), dense.embeddings)
    np.testing.assert_equal(layer.compute_mask(IDS).numpy(), dense.compute_mask(IDS).numpy())


@pytest.mark.parametrize("kind", ["dense", "ragged", "sparse"])
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn", "max"])
def test_bags_leave_zero_out_as_they_do_a_padding_idx(tmp_path, kind, combiner):
    masked = numbered_layer(mask_zero=True, combiner=combiner, **on_disk(tmp_path, 2))
    padded = numbered_layer(padding_idx=0, combiner=combiner)
    masked.table.assign([0], [[99.0, 99.0]])
    ids = as_kind(kind, [*IDS, [0, 0, 0]], np.int64)
    assert_close(masked(ids), padded(ids))
    for layer in (masked, padded):
        step(layer, lambda layer=layer: layer(ids))
    assert rows(masked) == {0: [99, 99], **rows(padded)}


def test_mask_zero_is_for_integers():
    with pytest.raises(ValueError, match='padding_idx=""'):
        sgd_layer(mask_zero=True)(["a"])
    with pytest.raises(ValueError, match='padding_idx=""'):
        sgd_layer(mask_zero=True, keep_strings=True)
    with pytest.raises(TypeError, match="mask_zero"):
        sgd_layer(mask_zero="yes")


@eager_and_traced
@pytest.mark.parametrize(
    ("own", "chosen"), [(None, "mean"), ("sum", None), ("max", "sqrtn"), ("sum", "max")]
)
def test_a_call_pools_as_a_layer_with_that_combiner(run, own, chosen):
    layer, twin = (numbered_layer(combiner=c, mask_zero=True) for c in (own, chosen))
    weights = np.ones((2, 3)) * [1, 2, 3] if chosen in ("mean", "sqrtn") else None
    output, expected = layer(IDS, weights, combiner=chosen), twin(IDS, weights)
    assert_close(output, expected)
    masks = (getattr(each, "_keras_mask", None) for each in (output, expected))
    np.testing.assert_equal(*map(np.asarray, masks))
    optimizers = keras.optimizers.SGD(), keras.optimizers.SGD()
    run(lambda: step(layer, lambda: layer(IDS, weights, combiner=chosen), optimizers[0]))()
    step(twin, lambda: twin(IDS, weights), optimizers[1])
    assert rows(layer) == rows(twin)
    assert layer.combiner == own


def item_and_history(collected):
    items, ids = numbered_layer(combiner="sum", mask_zero=True), keras.Input((3,), dtype="int64")
    if collected:
        collection = mxrec.SparseEmbeddingCollection(dict.fromkeys(("own", "mean", "each"), items))
        parts = collection(
            dict.fromkeys(collection.features, ids), combiner={"mean": "mean", "each": None}
        )
    else:
        parts = {
            "own": items(ids),
            "mean": items(ids, combiner="mean"),
            "each": items(ids, combiner=None),
        }
    assert [parts[name].shape for name in ("mean", "each")] == [(None, 2), (None, 3, 2)]
    masked = keras.layers.GlobalAveragePooling1D()(parts["each"])
    return keras.Model(
        ids, keras.ops.concatenate([parts["own"], parts["mean"], masked], -1)[:, ::2]
    )


@pytest.mark.parametrize("collected", [False, True])
def test_a_model_keeps_each_calls_pooling_through_saves_and_exports(tmp_path, collected):
    model = item_and_history(collected)
    model.save(tmp_path / "m.keras")
    model.export(tmp_path / "keras", verbose=False)
    mxrec.export_model(model, tmp_path / "stock")
    outer = keras.Sequential([keras.Input((3,), dtype="int64"), model])
    loaded = [tf.saved_model.load(str(tmp_path / name)) for name in ("keras", "stock")]
    for call in (
        model,
        outer,
        keras.saving.load_model(tmp_path / "m.keras"),
        *(each.serve for each in loaded),
    ):
        assert_close(call(tf.constant(IDS)), [[4, 2, 2], [4, 2, 2]])


def test_one_combiner_can_serve_a_whole_collection():
    collection = mxrec.SparseEmbeddingCollection(
        {"a": numbered_layer(), "b": numbered_layer()}, True
    )
    assert_close(
        collection({"a": IDS, "b": IDS + 1}, combiner="max"), [[3, 30, 4, 40], [2, 20, 3, 30]]
    )


def test_a_bad_combiner_is_named():
    layer = numbered_layer(combiner="sum")
    with pytest.raises(ValueError, match="combiner='avg'"):
        layer(IDS, combiner="avg")
    with pytest.raises(ValueError, match="combiner=None, which takes no `weights`"):
        layer(IDS, np.ones((2, 3)), combiner=None)
    with pytest.raises(ValueError, match=r"some of \['a'\]. Received: \['b'\]"):
        mxrec.SparseEmbeddingCollection({"a": layer})({"a": IDS}, combiner={"b": "sum"})
