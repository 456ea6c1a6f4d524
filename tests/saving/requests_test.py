"""A request that runs beside a restore sees one step, with no lock of the user's."""

import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec._base import gate
from tests.helpers import sgd_layer

IDS = np.array([1, 1])


class Stalling(keras.Model):
    """It gives each table's row and a dense weight, and can stall between the two lookups."""

    def __init__(self, value):
        super().__init__()
        self.first, self.second = sgd_layer(name="first"), sgd_layer(name="second")
        self.bias = self.add_weight((), keras.initializers.Constant(value), name="bias")
        for layer in self.first, self.second:
            layer.table.assign([1], [[value]])
        self.pause = lambda: None
        self.built = True

    def call(self, ids):
        def stall(rows):
            self.pause()
            return rows

        first = tf.ensure_shape(tf.numpy_function(stall, [self.first(ids)], tf.float32), [None, 1])
        second = self.second(ids + tf.cast(first[:, 0] * 0, tf.int64))
        return tf.concat([first, second, second * 0 + self.bias], 1)


WAYS = {
    "eager": lambda model: model,
    "predict_on_batch": lambda model: model.predict_on_batch,
    "predict": lambda model: lambda ids: model.predict(ids, batch_size=1, verbose=0),
    "tf.function": lambda model: tf.function(lambda ids: model(ids)),
}


def stalled(model, threads, ask, then=lambda: None):
    """Starts a request that stalls once. Returns it, and the event that lets it go on."""
    entered, go_on = threading.Event(), threading.Event()

    def pause():
        if not entered.is_set():
            entered.set()
            go_on.wait(60)
            then()

    model.pause = pause
    request = threads.submit(ask, IDS)
    assert entered.wait(60)
    return request, go_on


@pytest.mark.parametrize("way", WAYS)
def test_a_restore_waits_for_a_running_request_and_lets_others_pass(tmp_path, way):
    mxrec.save_checkpoint(Stalling(2), tmp_path)
    ask = WAYS[way](model := Stalling(1))
    with ThreadPoolExecutor(2) as threads:
        request, go_on = stalled(model, threads, ask)
        restore = threads.submit(mxrec.restore_checkpoint, model, tmp_path, rows_only=True)
        try:
            while not (gate._restores or restore.done()):
                pass
            assert np.unique(model(IDS)).tolist() == [1]
        finally:
            go_on.set()
        assert np.unique(request.result()).tolist() == [1]
        restore.result()
    assert np.unique(ask(IDS)).tolist() == [2]


def test_a_request_may_wait_for_another_and_other_models_are_not_waited_for(tmp_path):
    mxrec.save_checkpoint(Stalling(2), tmp_path)
    model, other = Stalling(1), Stalling(1)
    with ThreadPoolExecutor(3) as threads:
        request, go_on = stalled(model, threads, model, lambda: threads.submit(model, IDS).result())
        mxrec.restore_checkpoint(other, tmp_path)
        restore = threads.submit(mxrec.restore_checkpoint, model, tmp_path)
        while not gate._restores:
            pass
        go_on.set()
        assert (np.unique(request.result(60)).tolist(), restore.result(60)) == ([1], 0)


def test_a_request_that_never_ends_makes_the_restore_refuse(tmp_path, monkeypatch):
    monkeypatch.setattr(gate, "MOST_WAIT_SECONDS", 0.1)
    mxrec.save_checkpoint(Stalling(2), tmp_path)
    model = Stalling(1)
    with ThreadPoolExecutor(1) as threads:
        _, go_on = stalled(model, threads, model)
        with pytest.raises(tf.errors.FailedPreconditionError, match="Nothing was restored"):
            mxrec.restore_checkpoint(model, tmp_path)
        go_on.set()
    assert np.unique(model(IDS)).tolist() == [1]


def test_many_requests_beside_many_restores_never_mix_two_steps(tmp_path):
    folders = [mxrec.save_checkpoint(Stalling(n), tmp_path / str(n)) for n in (1, 2)]
    model, done = Stalling(1), threading.Event()

    def keep_asking(ask):
        seen = set()
        while not done.is_set():
            seen.add(tuple(np.unique(ask(IDS))))
        return seen

    asks = [way(model) for way in WAYS.values()]
    for ask in asks:
        ask(IDS)
    with ThreadPoolExecutor(len(asks)) as threads:
        askers = [threads.submit(keep_asking, ask) for ask in asks]
        try:
            for folder in folders * 8:
                mxrec.restore_checkpoint(model, folder, rows_only=True)
        finally:
            done.set()
    assert set().union(*(asker.result() for asker in askers)) == {(1,), (2,)}


@pytest.mark.parametrize("way", WAYS)
def test_a_restore_reaches_the_statistics_of_a_normalization(tmp_path, way):
    def build():
        ids, scale = keras.Input((), dtype="int64"), keras.layers.Normalization(name="scale")
        return keras.Model(ids, scale(sgd_layer(default_value=5.0)(ids)))

    trainer, ask = build(), WAYS[way](server := build())
    assert np.unique(ask(IDS)).tolist() == [5]
    trainer.get_layer("scale").adapt(np.float32([[0], [4]]))
    mxrec.save_checkpoint(trainer, tmp_path)
    mxrec.restore_checkpoint(server, tmp_path, rows_only=True)
    assert np.unique(ask(IDS)).tolist() == [1.5]


def test_a_restore_refuses_to_leave_old_statistics_in_another_trace(tmp_path):
    def build():
        return keras.Sequential([keras.Input((1,)), keras.layers.Normalization(name="scale")])

    sgd_layer()  # The first table installs the wrappers.
    trainer, server, values = build(), build(), np.float32([[5]])
    trainer.layers[0].adapt(np.float32([[0], [4]]))
    mxrec.save_checkpoint(trainer, tmp_path / "saves")
    server.predict_on_batch(values)
    data = tf.data.Dataset.from_tensors(values).map(server.layers[0])
    tf.train.Checkpoint(batches=iter(data)).save(tmp_path / "batches")  # It has no state.
    with pytest.raises(ValueError, match="'scale' as constants"):
        mxrec.restore_checkpoint(server, tmp_path / "saves")
    del data
    mxrec.restore_checkpoint(server, tmp_path / "saves")
    assert server.predict_on_batch(values).item() == 1.5
