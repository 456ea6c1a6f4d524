"""`mxrec.prefetch` brings the right rows into the page cache, and changes nothing else."""

import collections
import ctypes
import gc
import mmap
import os
import time
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.helpers import on_disk, sgd_layer, whole_state
from tests.models import THRESHOLDS, batch, click_model, model_state
from tests.mpi import mpirun

DIM = mmap.PAGESIZE // 4  # so that a page holds one row


def descriptors_in(folder):
    links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
    return [int(link.name) for link in links if os.readlink(link).startswith(f"{folder}/")]


def cached_rows(folder):
    """The first value of each row that is in the page cache."""
    found = set()
    for descriptor in descriptors_in(folder):
        if size := os.fstat(descriptor).st_size:
            with mmap.mmap(descriptor, size) as mapped:
                pages = (ctypes.c_char * (size // mmap.PAGESIZE))()
                start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
                assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(size), pages) == 0
            for page in np.flatnonzero(np.frombuffer(pages, np.uint8) & 1):
                found.add(np.frombuffer(os.pread(descriptor, 4, page * mmap.PAGESIZE), "f4").item())
    return found


def drop_page_cache(folder):
    for descriptor in descriptors_in(folder):
        os.fdatasync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_rows(folder):
        pytest.skip("This file system is all in memory.")


def cold_layer(folder, keys=range(200), **arguments):
    """Row n, which is that of the nth key, is all n. Only the last few are in RAM."""
    layer = sgd_layer(DIM, **on_disk(folder, 4), **arguments)
    for number, key in enumerate([*keys, *range(-8, 0)]):
        layer.table.assign([key], np.full((1, DIM), number))
    layer.table.remove(range(-8, 0))
    drop_page_cache(folder)
    return layer


def require_cached(folder, expected):
    deadline = time.monotonic() + 60
    while not cached_rows(folder) >= expected and time.monotonic() < deadline:
        time.sleep(0.01)
    assert cached_rows(folder) == expected


def dataset_of(*batches):
    first, *rest = map(tf.data.Dataset.from_tensors, batches)
    return first.concatenate(dataset_of(*batches[1:])) if rest else first


@pytest.fixture(autouse=True)
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        yield


def test_it_runs_two_batches_ahead_and_no_more(tmp_path):
    layer = cold_layer(tmp_path)
    before, stats = whole_state(layer), layer.table.stats()
    drop_page_cache(tmp_path)
    batches = iter(mxrec.prefetch(tf.data.Dataset.range(100, 200).batch(5), layer))
    assert next(batches).numpy().tolist() == [100, 101, 102, 103, 104]
    require_cached(tmp_path, set(range(100, 115)))
    assert layer.table.stats() == stats
    np.testing.assert_equal(whole_state(layer), before)


def test_it_follows_ids_through_the_models_preprocessing(tmp_path):
    words, tags = cold_layer(tmp_path / "w"), cold_layer(tmp_path / "t", combiner="sum")
    inputs = {
        "word": keras.Input((), dtype="string", name="word"),
        "tags": keras.Input((None,), dtype="int32", ragged=True, name="tags"),
    }
    vocabulary = keras.layers.StringLookup(vocabulary=list("abcdef"), num_oov_indices=0)
    found = [words(vocabulary(inputs["word"]) + 50), tags(inputs["tags"])]
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()(found)))
    own = {"word": ["b", "f"], "tags": tf.ragged.constant([[7, 9, 7], [120]])}
    ((same, labels),) = mxrec.prefetch(dataset_of((own, [0.0, 1.0])), model)
    assert (same["tags"].to_list(), labels.numpy().tolist()) == ([[7, 9, 7], [120]], [0, 1])
    require_cached(tmp_path / "w", {51, 55})
    require_cached(tmp_path / "t", {7, 9, 120})


def test_a_subclassed_model_with_strings_and_sparse_ids(tmp_path):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.names = cold_layer(tmp_path / "n", [*"abcde", *map(str, range(195))])
            self.items = cold_layer(tmp_path / "i", combiner="mean")
            self.score = keras.layers.Dense(1)

        def call(self, inputs):
            names, items = inputs
            lower = tf.function(tf.strings.lower)(names[:, 0])
            return self.score(self.names(lower) + self.items(items))

    items = tf.sparse.from_dense([[0, 30], [40, 0]])
    assert len(list(mxrec.prefetch(dataset_of((([["C", "x"], ["e", "y"]], items),)), Model()))) == 1
    require_cached(tmp_path / "n", {2, 4})
    require_cached(tmp_path / "i", {30, 40})


def test_a_function_stands_for_a_custom_step(tmp_path):
    layer = cold_layer(tmp_path)
    list(mxrec.prefetch(dataset_of(([1, 2], [30])), lambda _, items: layer(items * 2)))
    require_cached(tmp_path, {60})


def test_a_named_tuple_holds_inputs_and_labels_as_in_fit(tmp_path):
    pair = collections.namedtuple("Pair", "ids labels")([3, 4], [0.0, 1.0])
    (same,) = mxrec.prefetch(dataset_of(pair), cold_layer(tmp_path))
    assert same.labels.numpy().tolist() == [0, 1]
    require_cached(tmp_path, {3, 4})


def test_a_model_is_built_under_its_own_strategy(tmp_path):
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        model = keras.Sequential([sgd_layer(**on_disk(tmp_path, 4)), keras.layers.Dense(1)])
        model.compile("adam", "mse")
    data = dataset_of((np.arange(8), np.ones(8)))
    model.fit(mxrec.prefetch(data, model), verbose=0, shuffle=False)
    assert int(model.layers[0].table.size()) == 8


def test_a_collection_that_takes_one_tensor(tmp_path):
    layers = {name: cold_layer(tmp_path / name) for name in "ab"}
    list(mxrec.prefetch(dataset_of([[1, 2], [3, 4]]), mxrec.SparseEmbeddingCollection(layers)))
    require_cached(tmp_path / "a", {1, 3})
    require_cached(tmp_path / "b", {2, 4})


def test_ids_that_are_drawn_or_looked_up_are_left_out_and_nothing_runs_twice(tmp_path):
    known, drawn = cold_layer(tmp_path / "k"), cold_layer(tmp_path / "d", name="drawn")
    calls = tf.Variable(0)

    def step(ids):
        calls.assign_add(1)
        drawn(tf.random.uniform([3], 0, 200, tf.int64))
        drawn(tf.cast(known(ids)[:, 0], tf.int64))

    with pytest.warns(UserWarning, match=r"\['drawn'\] cannot be prefetched"):
        list(mxrec.prefetch(dataset_of([5, 6]), step))
    require_cached(tmp_path / "k", {5, 6})
    assert (cached_rows(tmp_path / "d"), int(calls)) == (set(), 0)


@pytest.mark.parametrize("is_on_disk", [True, False])
def test_training_keeps_every_bit(tmp_path, is_on_disk):
    data = tf.data.Dataset.from_tensor_slices(batch(0, 480)).batch(16)
    results = []
    for prefetches in False, True:
        model = click_model(0, THRESHOLDS | (on_disk(tmp_path, 8) if is_on_disk else {}))
        batches = mxrec.prefetch(data, model) if prefetches else data
        callbacks = [mxrec.callbacks.Evict(every_steps=7)]
        losses = model.fit(batches, epochs=2, verbose=0, shuffle=False, callbacks=callbacks).history
        hits = model.get_layer("users").table.stats().get("cache_hit_rate")
        results.append([losses, hits, model_state(model), model.predict(batches, verbose=0)])
    np.testing.assert_equal(*results)


def test_a_pipeline_goes_on_through_restores_and_can_be_checkpointed(tmp_path):
    model = click_model(0, on_disk(tmp_path, 8))
    data = mxrec.prefetch(tf.data.Dataset.from_tensor_slices(batch(0, 64)).batch(16), model)
    model.fit(data, verbose=0, shuffle=False)
    options = tf.data.Options()
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    data = data.with_options(options)
    saved, batches = mxrec.save_checkpoint(model, tmp_path / "saves"), iter(data.repeat())
    for _ in range(10):
        next(batches)
        mxrec.restore_checkpoint(model, saved)
    state = tf.train.Checkpoint(batches=batches)
    path, expected = state.write(str(tmp_path / "batches")), next(batches)[1]
    state.read(path)
    np.testing.assert_equal(next(batches)[1].numpy(), expected.numpy())


def test_the_files_go_with_the_model_and_the_dataset(tmp_path):
    layer = cold_layer(tmp_path)
    list(mxrec.prefetch(dataset_of([5, 6]), layer))
    del layer
    gc.collect()
    assert descriptors_in(tmp_path) == []


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"`dataset` must be.*Received: Sparse"):
        mxrec.prefetch(sgd_layer(), dataset_of([1]))
    with pytest.raises(TypeError, match="`model` must be"):
        mxrec.prefetch(dataset_of([1]), 2)
    with pytest.raises(ValueError, match="looks up no mxrec table"):
        mxrec.prefetch(dataset_of([[1.0]]), keras.layers.Dense(1))


@pytest.mark.slow
def test_on_two_ranks_it_says_what_it_misses_and_keeps_every_bit(tmp_path):
    code = """
        import sys, numpy as np, pytest, tensorflow as tf, mxrec
        from tests.helpers import on_disk
        from tests.models import batch, click_model, model_state
        rank = mxrec.distributed.rank_and_size()[0]
        data, states = tf.data.Dataset.from_tensor_slices(batch(rank, 160)).batch(16), []
        for prefetches in False, True:
            model = click_model(0, on_disk(sys.argv[1], 8) | {"is_dp": False})
            model.compile(mxrec.distributed.DistributedOptimizer("adam"), "mse")
            if prefetches:
                with pytest.warns(UserWarning, match="are sharded"):
                    data = mxrec.prefetch(data, model)
            model.fit(data, verbose=0, shuffle=False)
            states.append(model_state(model))
        np.testing.assert_equal(*states)
    """
    mpirun(2, code, tmp_path)
