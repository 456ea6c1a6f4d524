"""A live export follows a trainer's checkpoints, with none of the model's code."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec import checkpoints
from mxrec._serve.following import Follower
from mxrec._serve.model import DEFAULT, Model
from tests.helpers import FIXTURES, assert_close, on_disk
from tests.saving.trainer import new_model, tables, train

IDS = np.arange(-1, 100)


class Served:
    def __init__(self, trainer, folder, **options):
        self.trainer, self.saves, self.rng = trainer, folder / "saves", np.random.default_rng(0)
        mxrec.export_model(trainer, folder / "served", live=True, **options)
        self.model = Model(str(folder / "served"), 0)
        self.follower = Follower(self.model, str(self.saves))

    def save(self, **options):
        options = {"delta": True, "max_to_keep": None} | options
        return Path(mxrec.save_checkpoint(self.trainer, self.saves, **options))

    def advance(self, **options):
        """Returns the new checkpoint's folder, and what it predicts."""
        train(self.trainer, self.rng)
        tables(self.trainer)[0].table.remove(self.rng.integers(0, 100, 5))
        return self.save(**options), self.trainer([IDS, IDS])

    def answer(self, ids=IDS):
        self.follower.poll()
        signature = self.model.signature(DEFAULT)
        outputs, step = self.model.run(signature, dict.fromkeys(signature.inputs, ids))
        return outputs["output_0"], step

    def check(self, step, predictions, problem=None):
        found, served = self.answer()
        assert_close(found, predictions, 1e-6)
        assert served == step
        assert problem in self.follower.problem if problem else self.follower.problem is None


@pytest.fixture
def served(tmp_path):
    train(trainer := new_model(), np.random.default_rng(1))
    return Served(trainer, tmp_path)


PADDED = {"padding_keys": [-1], "padding_keys_mask": True, "padding_keys_len": 30}
KINDS = {
    "plain": {"padding_idx": 3, "default_value": 0.5},
    "bounded": {"host_vocabulary_size": 40, "when_full": "lfu", "access_threshold": 2},
    "narrow": {"row_dtype": "bfloat16", "mask_zero": True},
}


@pytest.mark.parametrize("kind", [*KINDS, "on disk"])
def test_it_serves_its_own_rows_and_then_each_checkpoint(tmp_path, kind):
    trainer = new_model(**KINDS.get(kind, on_disk(tmp_path, 8)))
    for _ in range(2):
        train(trainer, np.random.default_rng(1))
    served = Served(trainer, tmp_path)
    served.check(2, trainer([IDS, IDS]), "holds no checkpoint")
    for step in range(3, 8):
        folder, predictions = served.advance(delta=step != 5)
        served.check(step, predictions)
        # Only the deltas that it lacks are read.
        for path in folder.glob("table-*"):
            path.write_bytes(bytes(path.stat().st_size))
        served.check(step, predictions)
    assert [x.stats().keys for x in served.model.tables] == [
        x.table.size() for x in tables(trainer)
    ]


def test_exporting_does_not_end_the_trainers_chain_of_deltas(served, tmp_path):
    first, _ = served.advance()
    mxrec.export_model(served.trainer, tmp_path / "served", live=True)
    assert first.name in (served.advance()[0] / "manifest.json").read_text()
    mxrec.export_model(served.trainer, tmp_path / "served")
    assert not list((tmp_path / "served").rglob("*.bin"))


@pytest.mark.parametrize("fault", ["byte", "manifest", "weight", "row", "model", "dim"])
@pytest.mark.parametrize("is_running", [True, False], ids=["running", "starting"])
def test_a_bad_checkpoint_is_passed_over_and_reported_once(served, caplog, fault, is_running):
    trainer, (_, good) = served.trainer, served.advance()
    if is_running:
        served.check(2, good)
    if fault in ("byte", "manifest"):
        path = served.advance()[0] / {"byte": "table-1-shard-0.bin"}.get(fault, "manifest.json")
        path.write_bytes(path.read_bytes()[:-9] + b"?" * 9)
    elif fault == "weight":
        trainer.layers[-1].bias.assign([np.inf])
    elif fault == "row":
        tables(trainer)[1].table.assign([5], [[np.nan, 0]])
    elif fault == "model":
        served.trainer = keras.Model(trainer.inputs, keras.layers.Dense(1)(trainer.output))
    else:
        served.trainer = keras.Layer()
        served.trainer.parts = [mxrec.SparseEmbedding(3, name=x) for x in ("users", "items")]
    if fault not in ("byte", "manifest"):
        served.save()
    cause = {"weight": "finite", "row": "finite", "model": "export it again", "dim": "shape (2,)"}
    for _ in range(2):
        served.check(2, good, cause.get(fault, "damaged"))
    assert served.follower.passed_over == caplog.text.count("Passed over") == 1
    mxrec.restore_checkpoint(trainer, served.saves / "checkpoint-000001")
    served.trainer = trainer
    served.check(3, served.advance(delta=False)[1])


def test_it_takes_the_newest_good_checkpoint_and_never_one_before_its_own(served):
    served.advance()
    held, predictions = served.advance(delta=False)
    (served.advance(delta=False)[0] / "dense.bin").unlink()
    served.check(3, predictions, "is missing")
    shutil.rmtree(held)
    served.check(3, predictions, "is missing")


def test_it_does_not_fall_back_behind_its_export(served, tmp_path):
    served.advance()
    folder, predictions = served.advance()
    (folder / "dense.bin").unlink()
    Served(served.trainer, tmp_path).check(3, predictions, "is missing")


def test_a_damaged_record_of_an_erasure_stops_nothing_else(served):
    _, predictions = served.advance()
    (served.saves / "erasure-5.json").write_text("{")
    served.check(2, predictions, "erase its keys again")


def test_a_model_that_gives_strings_takes_no_row_without_one(tmp_path):
    layer = mxrec.SparseEmbedding(1, keep_strings=True)
    layer.table.assign(["a"], [[1.0]])

    def best(ids):
        return layer.table.top_k(tf.ones_like(ids, tf.float32)[:, None], 1, strings=True)[1]

    endpoints = {"best": (best, [tf.TensorSpec([None], tf.int64)])}
    served = Served(layer, tmp_path, endpoints=endpoints)
    for key, value, word in ("b", 2.0, b"b"), ("b", 0.0, b"a"), (5, 9.0, b"a"):
        layer.table.assign([key], [[value]])
        served.save()
        assert served.answer(IDS[:1])[0].tolist() == [[word]]
        assert (served.follower.problem is None) == (key != 5)
    for live in False, True:
        with pytest.raises(ValueError, match="1 of its keys came as integers"):
            mxrec.export_model(layer, tmp_path / "x", endpoints=endpoints, live=live)


@pytest.mark.parametrize("live", [False, True])
def test_an_export_leaves_a_models_own_functions_as_they_were(tmp_path, live):
    class Nested(keras.Model):
        def __init__(self):
            super().__init__()
            self.rows = mxrec.SparseEmbedding(1)

        @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)])
        def query(self, ids):
            if tf.size(ids) > 1:
                ids = ids[:1]
            return self.rows(ids)

        def call(self, ids):
            return self.query(ids)

    model = Nested()
    for value in 1, 2:  # The second export finds the function traced.
        model.rows.table.assign([-1], [[value]])
        mxrec.export_model(
            model, tmp_path, input_signature=[tf.TensorSpec([None], tf.int64, "x")], live=live
        )
        model.rows.table.assign([-1], [[7]])
        assert model(IDS).numpy().tolist() == [[7]]
        served = Model(str(tmp_path), 0)
        if live:
            served.load_rows()
        assert served.run(served.signature(DEFAULT), {"x": IDS})[0]["output_0"].tolist() == [
            [value]
        ]


def test_a_store_that_fails_leads_to_no_older_step(served, monkeypatch):
    def fail(*_):
        raise OSError(5, "Input/output error")

    served.advance()
    _, predictions = served.advance()
    with monkeypatch.context() as patch:
        patch.setattr("os.listdir", fail)
        served.follower.poll()
    assert "Input/output" in served.follower.problem and not served.model.has_rows
    served.check(3, predictions)
    assert served.follower.passed_over == 0


def test_it_follows_a_rollback(served):
    _, first = served.advance()
    served.check(3, served.advance()[1])
    checkpoints.rollback(served.saves, 2)
    served.check(2, first)


@pytest.mark.parametrize("held", ["newest", "older", "pruned", "the export's"])
def test_erased_keys_go_whatever_it_holds(served, held):
    tables(served.trainer)[0].table.assign([1000, 1001], np.ones((2, 2)))
    if held == "the export's":
        served = Served(served.trainer, served.saves.parent)
    else:
        folder = served.save()
    served.answer()
    if held != "newest":
        served.trainer.layers[-1].bias.assign([np.nan])
        served.save(delta=False)
    if held == "pruned":
        shutil.rmtree(folder)
    assert served.model.tables[0].contains([1000, 1001]).numpy().all()
    checkpoints.erase(served.saves, "users", [1000])
    for _ in range(2):
        erased, kept, unknown = served.answer(np.array([1000, 1001, 1002]))[0]
        assert erased == unknown != kept


class Preprocessed(keras.Model):
    """Its parts have only their attributes for names."""

    def __init__(self, words, order=1):
        super().__init__()
        self.words = (
            keras.layers.IntegerLookup(vocabulary=words) if words else keras.layers.Identity()
        )
        for name in ("left", "right")[::order]:
            setattr(self, name, mxrec.SparseEmbedding(2))
            setattr(self, f"{name}_dense", keras.layers.Dense(1))
        self.scale = keras.layers.Normalization(axis=None)
        self.scale.build((None, 1))
        self.unsaved = mxrec.SparseEmbedding(1, is_save=False, is_grad=False, default_value=1.0)
        self(IDS)

    def call(self, ids):
        left, right = self.left(self.words(ids)), self.right(ids)
        scaled = self.scale(keras.ops.cast(ids[:, None], "float32"))
        return self.left_dense(left) + 2 * self.right_dense(right) + scaled + self.unsaved(ids)


def test_weights_match_by_identity_and_statistics_and_vocabularies_count(tmp_path):
    signature = [tf.TensorSpec([None], tf.int64)]
    served = Served(Preprocessed([5, 6]), tmp_path, input_signature=signature)
    served.trainer = trainer = Preprocessed([5, 6], order=-1)
    trainer.scale.adapt(np.float32([[1], [5]]))
    trainer.compile("adam", "mse")
    trainer.train_on_batch(IDS, IDS)
    served.save()
    served.check(1, trainer(IDS))
    served.trainer = Preprocessed([5, 6, 7])
    served.save()
    served.check(1, trainer(IDS), "vocabulary")
    served.trainer = Preprocessed(None)
    served.save()
    served.check(1, trainer(IDS), "lacks the vocabulary")


def test_padding_keys_read_their_initial_rows(tmp_path):
    mxrec.init(use_dynamic=False)
    layer = mxrec.SparseEmbedding(2, **PADDED)
    model = keras.Sequential([keras.Input((), dtype="int64"), layer])
    expected = model(IDS[:3])
    assert np.any(expected)
    assert_close(Served(model, tmp_path).answer(IDS[:3])[0], expected, 0)


def test_what_a_live_export_cannot_do_is_refused(served, tmp_path):
    loaded = tf.saved_model.load(str(tmp_path / "served"))
    with pytest.raises(tf.errors.FailedPreconditionError, match="mxrec serve"):
        loaded.serve([IDS, IDS])
    with pytest.raises(ValueError, match="takes no `quantize`"):
        mxrec.export_model(served.trainer, tmp_path / "x", live=True, quantize="int8")
    size = (lambda _: tables(served.trainer)[0].table.size()), [tf.TensorSpec([])]
    with pytest.raises(ValueError, match="table 'users' directly"):
        mxrec.export_model(served.trainer, tmp_path / "x", live=True, endpoints={"size": size})
    (rows,) = (tmp_path / "served").rglob("*.bin")
    rows.write_bytes(rows.read_bytes()[:-9] + b"?" * 9)
    with pytest.raises(tf.errors.DataLossError, match="checksum"):
        served.follower.poll()


def test_a_stored_live_export_opens():
    """It is the model of tests/saving/trainer.py, with the rows 7: [1, 2] and weights of one."""
    model = Model(str(FIXTURES / "live_export_1"), 0)
    model.load_rows()
    signature = model.signature(DEFAULT)
    outputs, _ = model.run(signature, dict.fromkeys(signature.inputs, np.array([7, 8])))
    assert outputs["output_0"].tolist() == [[7], [1]]
