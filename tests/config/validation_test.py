"""Each rule of mxrec.validation, met through the layer on both sides of its boundary."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec import SparseEmbedding, validation
from tests.helpers import assert_close, eager_and_traced, numbered_layer


def padded(**changes):
    arguments = {"padding_keys": [0], "padding_keys_mask": True, "padding_keys_len": 4}
    return SparseEmbedding(2, **(arguments | changes))


def works(layer, ids=(1,)):
    return layer(list(ids)).shape == (len(ids), 2)


def test_nothing_is_created_after_freeze_until_terminate():
    layer = SparseEmbedding(2)
    assert works(layer)
    SparseEmbedding(2)
    mxrec.freeze()
    assert works(layer)
    with pytest.raises(OSError, match="freeze"):
        SparseEmbedding([2, 2])
    mxrec.terminate()
    assert works(SparseEmbedding(2))


def test_init_runs_once_between_terminations():
    mxrec.init(use_dynamic=False)
    with pytest.raises(RuntimeError, match="terminate"):
        mxrec.init()
    mxrec.terminate()
    mxrec.init()
    assert works(SparseEmbedding(2))


def test_dynamic_expansion_needs_hbm_mode():
    assert works(SparseEmbedding(2, host_vocabulary_size=1))
    mxrec.init(use_dynamic_expansion=True)
    assert works(SparseEmbedding(2, host_vocabulary_size=0))
    with pytest.raises(ValueError, match="use_dynamic_expansion"):
        SparseEmbedding([2, 2], host_vocabulary_size=1)


@pytest.mark.parametrize("dim", [[], [2, 2], tf.TensorShape([]), tf.TensorShape(None)])
def test_the_embedding_size_is_one_dimensional(dim):
    with pytest.raises(ValueError, match="1-D"):
        SparseEmbedding(dim)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (3, [3]),
        (np.int8(3), [3]),
        ([3, 1, 3, np.int64(2), 1], [3, 1, 2]),
        ((2**63 - 1, -(2**63)), [2**63 - 1, -(2**63)]),
        (np.array([5, 5, 4]), [5, 4]),
    ],
)
def test_padding_keys_are_listed_once_in_order(keys, expected):
    assert validation.check_and_format_emb_padding_keys(keys, True, 1) == expected
    assert padded(padding_keys=keys).get_config()["padding_keys"] == expected


def test_no_padding_keys_give_an_empty_list():
    assert validation.check_and_format_emb_padding_keys(None, False, None) == []


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *(
            ({"padding_keys": keys, "padding_keys_mask": False}, TypeError, "padding_keys")
            for keys in (True, 1.0, "1", {1}, [1, True], [1.0], [[1]], np.ones(1), np.ones(1, bool))
        ),
        ({"padding_keys": [2**63]}, ValueError, str(2**63)),
        ({"padding_keys": -(2**63) - 1}, ValueError, str(-(2**63) - 1)),
        ({"padding_keys": np.array([2**63], np.uint64)}, ValueError, str(2**63)),
        ({"padding_keys": []}, ValueError, "Received 0 keys"),
        ({"padding_keys": np.broadcast_to(0, 2**31)}, ValueError, f"Received {2**31} keys"),
        ({"padding_keys": None}, ValueError, "go together"),
        ({"padding_keys_mask": False, "padding_keys_len": 0}, ValueError, "go together"),
        *(({"padding_keys_len": n}, ValueError, "padding_keys_len") for n in (None, 0, True, 1.0)),
    ],
)
def test_bad_padding_keys(changes, error, message):
    with pytest.raises(error, match=message):
        padded(**changes)


def test_a_feature_spec_must_be_bound_for_the_mode():
    layer, spec = numbered_layer(), mxrec.FeatureSpec("user")
    with pytest.raises(RuntimeError, match="not initialized"):
        mxrec.sparse_lookup(layer, spec)
    spec.bind(tf.constant([2]), True)
    assert (spec.initialized, spec.pipeline_mode) == (True, {True})
    assert_close(mxrec.sparse_lookup(layer, spec, is_train=True), [[2, 20]])
    with pytest.raises(RuntimeError, match="is_training=False"):
        mxrec.sparse_lookup(layer, spec, is_train=False)


@eager_and_traced
@pytest.mark.parametrize(("ranks", "is_dp", "most"), [(1, False, 1), (3, False, 3), (3, True, 1)])
def test_the_host_slice_has_a_limit(run, monkeypatch, ranks, is_dp, most):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", str(ranks))
    size = most * validation.MAX_VOCABULARY_SIZE
    assert works(run(SparseEmbedding(2, host_vocabulary_size=size, is_dp=is_dp)))
    too_large = SparseEmbedding(2, host_vocabulary_size=size + 1, is_dp=is_dp)
    with pytest.raises(ValueError, match="1000000001 host rows"):
        works(run(too_large))


@pytest.mark.parametrize("send_count", [None, 0, -1, True, 1.0, "1"])
def test_static_mode_needs_a_send_count(send_count):
    layer = SparseEmbedding(2, send_count=send_count)
    assert works(layer)
    mxrec.init(use_dynamic=False)
    assert works(SparseEmbedding(2, send_count=np.int32(1)))
    with pytest.raises(ValueError, match="positive integer `send_count`"):
        works(layer)


@pytest.mark.parametrize(
    ("ranks", "device", "host", "message"),
    [
        (1, 4, 4, None),
        (1, None, 4, None),
        (1, 3, 0, None),
        (1, 3, 3, "`device_vocabulary_size` to 4"),
        (1, 4, 3, "`host_vocabulary_size` to 4"),
        (2, 15, 15, None),
        (2, 14, 15, "`device_vocabulary_size` to 16"),
        (2, 15, 14, "`host_vocabulary_size` to 16"),
    ],
)
def test_static_slices_hold_what_all_ranks_may_send(monkeypatch, ranks, device, host, message):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", str(ranks))
    mxrec.init(use_dynamic=False)
    layer = SparseEmbedding(
        2, device_vocabulary_size=device, host_vocabulary_size=host, send_count=4
    )
    if message is None:
        assert works(layer)
    else:
        with pytest.raises(ValueError, match=message):
            works(layer)


def test_dynamic_expansion_waives_the_slice_sizes():
    sizes = {"slice_device_vocabulary_size": 1, "slice_host_vocabulary_size": 1}
    arguments = {"table_name": "t", "is_hbm": False, **sizes}, None, 4, True
    mxrec.init(use_dynamic=False, use_dynamic_expansion=True)
    assert validation.check_emb_lookup_params(*arguments) is None


@eager_and_traced
def test_send_count_bounds_the_distinct_keys_of_a_lookup(run):
    mxrec.init(use_dynamic=False)
    layer = run(SparseEmbedding(2, send_count=2, padding_idx=0))
    assert works(layer, [1, 2, 2, 0, 1])
    with pytest.raises(tf.errors.InvalidArgumentError, match="send_count to at least 3"):
        works(layer, [1, 2, 3])


def test_padding_keys_len_stands_in_for_send_count():
    mxrec.init(use_dynamic=False)
    assert works(padded(), [1, 2, 3, 4])
    assert works(padded(send_count=5), [1, 2, 3, 4, 5])
    with pytest.raises(tf.errors.InvalidArgumentError, match="send_count=4"):
        works(padded(), [1, 2, 3, 4, 5])


def test_one_graph_holds_128_lookups_of_a_table():
    layer, other = SparseEmbedding(2, name="items"), SparseEmbedding(2)

    def repeat(times):
        return [other([1]), *(layer([1]) for _ in range(times))]

    assert len(repeat(129)) == 130
    for _ in range(2):
        assert len(tf.function(repeat)(validation.MULTI_LOOKUP_TIMES)) == 129
    with pytest.raises(RuntimeError, match="'items' is looked up 129 times"):
        tf.function(repeat)(129)


@pytest.mark.parametrize("setting", [{"is_dp": True}, {"is_grad": False}])
def test_padding_keys_exclude_is_dp_and_is_grad_false(setting):
    allowed = SparseEmbedding(2, **setting)
    with pytest.raises(RuntimeError, match=next(iter(setting))) as kept_alive:
        padded(**setting)
    assert works(allowed), kept_alive


def test_trainable_false_trips_no_rule():
    mxrec.init(use_dynamic=False)
    assert works(padded(trainable=False))


@eager_and_traced
def test_tables_that_all_have_padding_keys_need_static_mode(run):
    mxrec.freeze()
    mxrec.terminate()
    layer = padded()
    layer(keras.Input((3,), dtype="int64"))
    for check in (lambda: works(run(layer)), mxrec.freeze):
        with pytest.raises(RuntimeError, match=r"use_dynamic=False.*padding_idx"):
            check()
    plain = SparseEmbedding(2)
    assert works(run(layer))
    del plain
    gc.collect()
    with pytest.raises(RuntimeError, match="use_dynamic=False"):
        works(layer)
