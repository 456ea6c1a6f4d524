"""What is saved of a table opens with either placement."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from tests.gpu.models import assert_same_model, batch, layers_of, model_on, train
from tests.helpers import assert_close, rows, run_python, sgd_layer, step

BOTH_WAYS = pytest.mark.parametrize(
    "places", [("gpu", "host"), ("host", "gpu"), ("gpu", "gpu")], ids=str
)


def by_checkpoint(source, target, folder):
    mxrec.save_checkpoint(source, folder)
    mxrec.restore_checkpoint(target, folder)


def by_weights_file(source, target, folder):
    source.save_weights(folder / "m.weights.h5")
    target.load_weights(folder / "m.weights.h5")


def by_weights(source, target, _):
    target.set_weights(source.get_weights())


def by_tensorflow(source, target, folder):
    options = tf.train.CheckpointOptions(experimental_enable_async_checkpoint=True)
    checkpoint = tf.train.Checkpoint(model=source)
    path = checkpoint.write(folder / "tf", options)
    checkpoint.sync()
    tf.train.Checkpoint(model=target).read(path).expect_partial()


@BOTH_WAYS
@pytest.mark.parametrize("move", [by_checkpoint, by_weights_file, by_weights, by_tensorflow])
def test_training_goes_on_where_the_table_has_moved(places, move, tmp_path):
    source, target = train(model_on(places[0]), range(3)), train(model_on(places[1]), [9])
    move(source, target, tmp_path)
    assert_same_model(target, source, 0)
    assert_same_model(train(target, range(3, 5)), train(source, range(3, 5)))


@BOTH_WAYS
def test_a_half_finished_accumulation_moves_too(places, tmp_path):
    source, target = (
        model_on(place, optimizer=keras.optimizers.SGD(0.1, gradient_accumulation_steps=3))
        for place in places
    )
    by_checkpoint(train(source, range(5)), train(target, range(3)), tmp_path)
    assert_same_model(train(target, [5]), train(source, [5]))


@BOTH_WAYS
@pytest.mark.parametrize("rows_only", [False, True])
def test_a_follower_takes_each_delta_in_place(places, rows_only, tmp_path):
    source, target = train(model_on(places[0]), range(3)), model_on(places[1])
    mxrec.save_checkpoint(source, tmp_path)
    mxrec.restore_checkpoint(target, tmp_path, rows_only=rows_only)
    for seed in 3, 4:
        train(source, [seed])
        gone = np.unique(batch(seed - 1)[0]["user_id"])[:3]
        layers_of(source)[0].table.remove(gone)
        mxrec.save_checkpoint(source, tmp_path, delta=True)
        changes = list(mxrec.read_changes(tmp_path, since=seed, tables=["user"]))
        keys, removed = (
            {key for c in changes for key in getattr(c, n)} for n in ("keys", "removed")
        )
        assert keys == set(batch(seed)[0]["user_id"]) - set(gone)
        assert removed == set(gone)
        mxrec.restore_checkpoint(target, tmp_path, rows_only=rows_only)
        assert list(map(rows, layers_of(target))) == list(map(rows, layers_of(source)))


def test_a_table_with_options_of_the_host_gives_its_rows(tmp_path):
    options = {"row_dtype": "bfloat16", "access_threshold": 2, "eviction_threshold": 5}
    source = sgd_layer(2, name="t", when_full="lfu", device_vocabulary_size=9, **options)
    step(source, lambda: source([1, 1, 2], training=True))
    target = sgd_layer(2, name="t", placement="gpu")
    by_checkpoint(source, target, tmp_path)
    assert rows(target) == {1: [-2, -2]}


def test_a_keras_file_keeps_the_placement_and_an_export_needs_none(gpu, tmp_path):
    model, ids = train(model_on("gpu"), range(3)), batch(1)[0]
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert [layer.table._config.gpu for layer in layers_of(loaded)] == [gpu, gpu]
    assert_same_model(loaded, model, 0)
    mxrec.export_model(model, tmp_path / "stock")
    model.export(tmp_path / "own", verbose=False)
    for name in "stock", "own":
        served = tf.saved_model.load(tmp_path / name)
        assert_close(served.serve(ids), model(ids))


def test_whole_models_open_on_a_machine_without_a_gpu(tmp_path):
    model = train(model_on("gpu"), range(3))
    model.save(tmp_path / "m.keras")
    model.export(tmp_path / "own", verbose=False)
    code = """
        import sys, keras, numpy as np, tensorflow as tf, mxrec
        from tests.gpu.models import batch
        loaded = keras.saving.load_model(sys.argv[1] + "/m.keras")
        served = tf.saved_model.load(sys.argv[1] + "/own")
        np.save(sys.argv[1] + "/out", [loaded(batch(1)[0]), served.serve(batch(1)[0])])
    """
    result = run_python(code, tmp_path, CUDA_VISIBLE_DEVICES="", TF_CPP_MIN_LOG_LEVEL="1")
    assert_close(np.load(tmp_path / "out.npy"), [model(batch(1)[0])] * 2)
    words = "Table 'user' was saved with placement='gpu', and is loaded on the host"
    assert result.stderr.count(words) >= 2
