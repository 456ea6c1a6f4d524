"""`when_full`, `shrink`, `usage`, and the limit on pending counts."""

import collections
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import eager_and_traced, on_disk, rows, run_python, sgd_layer, step, whole_state
from tests.layers.copies_test import CARRY

POLICIES = pytest.mark.parametrize("policy", ["lru", "lfu"])
WAYS = ["set_weights", "weights_file", "tf_checkpoint", "mxrec_checkpoint"]


def bounded(size, policy, **arguments):
    sizes = {} if "ssd_data_path" in arguments else {"device_vocabulary_size": size}
    return sgd_layer(when_full=policy, name="items", **sizes, **arguments)


def train(layer, *batches):
    for ids in batches:
        step(layer, lambda ids=ids: layer(ids))


def model_of(layer):
    model = keras.Sequential([keras.Input((), dtype="int64"), layer], name="model")
    model.compile("sgd", "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def stream(steps, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.zipf(1.3, 12) % 90 + number for number in range(steps)]


def test_lru_matches_an_ordered_dict():
    layer, expected = bounded(5, "lru"), collections.OrderedDict()
    for key in np.random.default_rng(0).integers(0, 9, 60).tolist():
        train(layer, [key])
        layer([99, *expected])
        expected[key] = expected.pop(key, [0])
        expected[key][0] -= 1
        if len(expected) > 5:
            expected.popitem(last=False)
        assert rows(layer) == expected
    stats = layer.table.stats()
    assert stats["evicted"] == stats["inserted"] - 5 > 10


def test_lfu_counts_occurrences_and_outlasts_a_scan():
    layer = bounded(4, "lfu")
    train(layer, [1] * 9 + [2] * 5, [2, 2, 3], *([key] for key in range(10, 20)))
    assert layer.table.usage([[1, 2], [3, 19]]).numpy().tolist() == [[9, 7], [0, 1]]
    assert rows(layer).keys() == {1, 2, 18, 19}


def test_old_hits_give_way():
    layer, optimizer = bounded(4, "lfu"), keras.optimizers.SGD()
    traced = tf.function(lambda ids: step(layer, lambda: layer(ids), optimizer))
    traced(tf.constant([1, 2] * 500))
    for number in range(400):
        traced(tf.constant([10 + number % 4] * 4))
        assert number > 50 or rows(layer).keys() > {1, 2}
    assert rows(layer).keys() == {10, 11, 12, 13}


@POLICIES
def test_a_batch_beyond_the_bound_changes_no_table(policy):
    layer, other = bounded(3, policy), sgd_layer(device_vocabulary_size=2, when_full=policy)
    both = mxrec.SparseEmbeddingCollection({"a": layer, "b": other}, True)
    step(both, lambda: both({"a": [1, 2, 3], "b": [1, 2, 2]}))
    before = whole_state(layer), whole_state(other)
    with pytest.raises(
        tf.errors.ResourceExhaustedError, match=r"device_vocabulary_size=2.*at least 3 rows"
    ):
        step(both, lambda: both({"a": [4, 5, 6], "b": [1, 7, 8]}))
    np.testing.assert_equal((whole_state(layer), whole_state(other)), before)


@POLICIES
def test_padding_keys_stay(policy):
    mxrec.init(use_dynamic=False)
    layer = bounded(3, policy, padding_keys=[0], padding_keys_mask=True, padding_keys_len=9)
    layer.table.assign([0], [[5.0]])
    train(layer, [1, 2], [3, 4], [5, 6, 0])
    assert rows(layer) == {0: [5], 5: [-1], 6: [-1]}
    assert layer.table.shrink(0) == 2
    assert rows(layer) == {0: [5]}


@POLICIES
@pytest.mark.parametrize("on_ssd", [False, True])
def test_a_run_resumed_from_every_delta_equals_an_unbroken_one(tmp_path, policy, on_ssd):
    common = {"access_threshold": 2, "eviction_threshold": 9, "optimizer": "adam"}
    common |= {"row_dtype": "bfloat16", "embeddings_initializer": "uniform", "seed": 1}
    storage = on_disk(tmp_path, 4, 8) if on_ssd else {}
    unbroken, resumed = bounded(12, policy, **common), bounded(12, policy, **common, **storage)
    for number, ids in enumerate(stream(45)):
        for layer in (unbroken, resumed):
            train(layer, ids)
            if number % 20 == 19:
                layer.table.evict()
        if number % 5 == 4:
            folder = mxrec.save_checkpoint(resumed, tmp_path / "c", delta=True)
            mxrec.restore_checkpoint(resumed := bounded(12, policy, **common, **storage), folder)
            np.testing.assert_equal(whole_state(resumed), whole_state(unbroken))
    assert len(list((tmp_path / "c").iterdir())) == 9
    assert unbroken.table.stats()["evicted"] > 40


@pytest.mark.parametrize(
    "way", [way for way in CARRY if way not in ("sharded_weights_files", "clone_model")]
)
def test_every_copy_carries_scores_and_narrow_rows(tmp_path, way):
    source, target = (model_of(bounded(3, "lfu", row_dtype="float16")) for _ in range(2))
    train(source.layers[0], [1, 1, 1, 2, 3, 3])
    train(target.layers[0], [7])
    layer = (CARRY[way](source, target, tmp_path) or target).layers[0]
    assert layer.table.usage([1, 2, 3, 7]).numpy().tolist() == [3, 1, 2, 0]
    layer.table.assign([4], [[0.1]])
    assert rows(layer) == {1: [-3], 3: [-2], 4: [np.float16(0.1)]}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("saved", "policy"), [("error", "lfu"), ("lru", "lfu"), ("lfu", "error")])
def test_another_policy_takes_the_rows_and_no_scores(tmp_path, way, saved, policy):
    source, target = model_of(bounded(3, saved)), model_of(bounded(3, policy))
    train(source.layers[0], [1, 1, 2])
    CARRY[way](source, target, tmp_path)
    train(layer := target.layers[0], [2])
    assert rows(layer) == {1: [-2], 2: [-2]}
    assert policy == "error" or layer.table.usage([1, 2]).numpy().tolist() == [0, 1]


@pytest.mark.parametrize("way", WAYS)
def test_a_smaller_table_takes_the_best_rows_and_says_so(tmp_path, way):
    source, target = model_of(bounded(5, "lru")), model_of(bounded(2, "lru"))
    train(source.layers[0], [3], [1], [5], [2], [4])
    with pytest.warns(
        UserWarning, match=r"'items' has device_vocabulary_size=2.*evicted 3 of the rows"
    ):
        CARRY[way](source, target, tmp_path)
    assert rows(target.layers[0]).keys() == {2, 4}


def test_a_smaller_table_takes_the_best_rows_at_the_end_of_a_chain(tmp_path):
    layer = bounded(4, "lru")
    train(layer, [1], [2], [3], [4])
    mxrec.save_checkpoint(layer, tmp_path)
    layer.table.remove([3, 4])
    train(layer, [5])
    mxrec.save_checkpoint(layer, tmp_path, delta=True)
    with pytest.warns(UserWarning, match="evicted 1 of the rows"):
        mxrec.restore_checkpoint(small := bounded(2, "lru"), tmp_path, skip_mismatch=True)
    assert rows(small).keys() == {2, 5}
    mxrec.save_checkpoint(small, tmp_path, delta=True)
    assert json.loads(max(tmp_path.glob("*/manifest.json")).read_text())["parent"] is None


def test_only_the_last_score_of_a_chain_counts(tmp_path):
    layer = bounded(3, "lfu")
    train(layer, [1] * 9 + [2] * 5 + [3] * 4)
    for _ in range(3):
        mxrec.save_checkpoint(layer, tmp_path, delta=True)
        layer.table.remove([1])
        train(layer, [1, 2, 3])
    with pytest.warns(UserWarning, match="evicted 1 of the rows"):
        mxrec.restore_checkpoint(small := bounded(2, "lfu"), tmp_path)
    assert rows(small).keys() == {2, 3}


def test_padding_does_not_age_counts():
    padded, plain = (bounded(2, "lfu", padding_idx=-1, seed=0) for _ in range(2))
    train(padded, [1, 2, -1, -1])
    train(plain, [1, 2])
    np.testing.assert_equal(whole_state(padded), whole_state(plain))


def test_a_shrink_that_evicts_nothing_still_frees_memory():
    table = bounded(20_000, "lru").table
    table.assign(range(20_000), np.zeros((20_000, 1)))
    table.remove(range(10, 20_000))
    before = table.stats()["bytes"]
    assert table.shrink(2**40) == 0 and table.stats()["bytes"] < before / 4


def test_an_import_evicts_nothing(tmp_path):
    for kind, array in {"key": np.arange(10, 13), "embedding": np.ones(3, np.float32)}.items():
        (tmp_path / kind).mkdir()
        array.tofile(tmp_path / kind / "slice_0.data")
    train(layer := bounded(4, "lfu"), [1, 2])
    with pytest.raises(tf.errors.ResourceExhaustedError, match="an import evicts no key"):
        layer.table.import_recsdk(tmp_path)
    assert rows(layer).keys() == {1, 2}
    layer.table.shrink(1)
    layer.table.import_recsdk(tmp_path)
    assert layer.table.size() == 4


@eager_and_traced
@pytest.mark.parametrize("on_ssd", [False, True])
def test_shrink_keeps_the_most_used_with_their_strings_and_reaches_a_delta(tmp_path, run, on_ssd):
    storage = on_disk(tmp_path, 30, 70) if on_ssd else {}
    layer = bounded(100, "lfu", keep_strings=True, **storage)
    train(layer, [str(key) for key in range(100) for _ in range(key)])
    mxrec.save_checkpoint(layer, tmp_path / "c")
    train(layer, ["99"])
    assert run(layer.table.shrink)(tf.constant(3)) == 96
    assert run(layer.table.shrink)(50) == 0
    mxrec.save_checkpoint(layer, tmp_path / "c", delta=True)
    mxrec.restore_checkpoint(restored := bounded(3, "lfu", keep_strings=True), tmp_path / "c")
    for each in (layer, restored):
        strings, values = (x.numpy().ravel() for x in each.table.export(strings=True))
        assert sorted(zip(strings, -values, strict=True)) == [
            (b"97", 97),
            (b"98", 98),
            (b"99", 100),
        ]
        usage = run(each.table.usage)(tf.ragged.constant([["99", "1"], []]))
        assert usage.to_list() == [[100, 0], []]


@pytest.mark.slow
def test_memory_goes_back_to_the_system(tmp_path):
    code = """
        import resource, sys, numpy as np, tensorflow as tf, mxrec

        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

        keys, kept = np.arange(400_000), np.arange(0, 400_000, 100)
        ssd = {"ssd_vocabulary_size": 9, "ssd_data_path": sys.argv[1]}
        for free, more in [
            (lambda table: table.shrink(len(kept)), {}),
            (lambda table: table.shrink(len(kept)), ssd),
            (lambda table: table.remove(np.setdiff1d(keys, kept)), {}),
            (lambda table: table.evict(), {"eviction_threshold": 5}),
        ]:
            table = mxrec.SparseEmbedding(
                64, optimizer="sgd", host_vocabulary_size=400_000, when_full="lru", **more
            ).table
            for part in np.split(keys, 40):
                table.assign(part, tf.zeros((len(part), 64)))
            table.remove(kept)
            table.set_clock(9)
            table.assign(kept, np.tile(kept[:, None], 64))
            before = resident()
            free(table)
            print(before - resident())
            assert table.size() == len(kept) and table.stats()["bytes"] < 2e6
            np.testing.assert_equal(table.lookup(kept).numpy(), np.tile(kept[:, None], 64))
    """
    freed = run_python(code, tmp_path).stdout.split()
    assert len(freed) == 4 and min(map(int, freed)) > 0.9 * 400_000 * 256


@pytest.mark.parametrize("policy", ["error", "lru"])
def test_pending_counts_are_bounded_and_recent_ones_still_admit(policy):
    layer = bounded(100, policy, access_threshold=2)
    for first in range(0, 200_000, 2000):
        train(layer, np.arange(first, first + 2000))
    assert 2000 < layer.table.stats()["pending_keys"] <= 4096
    assert layer.table.stats()["bytes"] < 500_000
    train(layer, [0, 199_999])
    assert rows(layer).keys() == {199_999}


def test_create_table_takes_both_options():
    layer = mxrec.create_table(
        tf.int64, 1, "t", "zeros", host_vocabulary_size=2, when_full="lru", row_dtype=tf.bfloat16
    )
    train(layer, [1, -1], [2], [3])
    assert rows(layer).keys() == {2, 3}
    assert layer.get_config().items() >= {"when_full": "lru", "row_dtype": "bfloat16"}.items()


def test_what_cannot_work_is_refused_by_name():
    with pytest.raises(ValueError, match="`when_full` must be one of"):
        bounded(3, "fifo")
    with pytest.raises(ValueError, match="'items' has when_full='lru', but grows"):
        bounded(None, "lru")
    for method in ("shrink", "usage"):
        with pytest.raises(ValueError, match=f"'items' keeps no scores, which `{method}` needs"):
            getattr(bounded(3, "error").table, method)(1)
    table = bounded(3, "lru").table
    for n in (-1, 1.5, tf.constant(1.5), tf.constant(-1), tf.constant([1, 2])):
        with pytest.raises(
            (TypeError, ValueError, tf.errors.InvalidArgumentError), match=r"`n`|items"
        ):
            table.shrink(n)
    dense = keras.layers.Embedding(4, 1, weights=[np.ones((4, 1))])
    with pytest.raises(ValueError, match="4 rows, which do not fit device_vocabulary_size=3"):
        mxrec.SparseEmbedding.from_embedding(dense, device_vocabulary_size=3, when_full="lru")
