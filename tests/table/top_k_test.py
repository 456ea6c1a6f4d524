"""`table.top_k`, against NumPy: in a table, in a function, and in both kinds of export."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import mxrec
from mxrec._export import stock_search
from mxrec._serve.model import DEFAULT, Model
from tests.helpers import as_kind, assert_close, eager_and_traced, on_disk, rows, sgd_layer, step


def best(layer, queries, k, exclude=None, cosine=False, padding=()):
    keys, rows = (each.numpy() for each in layer.table.export())
    rows, queries = rows.astype(np.float64), np.asarray(queries, np.float64)
    if cosine:
        rows, queries = (x / np.linalg.norm(x, axis=1)[:, None].clip(1e-6) for x in (rows, queries))
    scores, found = np.full((len(queries), k), -np.inf), np.full((len(queries), k), -1)
    for i, query in enumerate(queries):
        with np.errstate(all="ignore"):
            own = (rows * query).sum(1).astype(np.float32)
        left_out = np.array([*padding, *(exclude[i] if exclude else ())], np.int64)
        kept = ~np.isin(keys, left_out) & (own > -np.inf)
        order = np.lexsort((keys[kept], -own[kept]))[:k]
        scores[i, : len(order)], found[i, : len(order)] = own[kept][order], keys[kept][order]
    return scores, found


@pytest.mark.parametrize("seed", range(40))
def test_random_searches_equal_numpys(seed, tmp_path):
    rng = np.random.default_rng(seed)
    dim, size = rng.choice([1, 3, 16, 37, 64]), rng.choice([0, 5, 97, 3000, 20_000])
    count, k, cosine = rng.choice([0, 1, 3, 4, 20, 70]), rng.choice([1, 10, 200]), seed % 3 == 0
    arguments, padding = [({}, []), ({"mask_zero": True}, [0]), ({"padding_idx": 2}, [2])][seed % 3]
    arguments = arguments | {"row_dtype": str(rng.choice(["float32", "bfloat16", "float16"]))}
    arguments |= on_disk(tmp_path, 50) if seed % 4 == 0 else {"optimizer": "adam"}
    layer, has_ties = mxrec.SparseEmbedding(dim, **arguments), seed % 2 and not cosine
    keys = np.r_[0:3, rng.integers(-(2**63), 2**63 - 1, size)][:size]
    rows, queries = (
        np.float32(rng.integers(-2, 3, (n, dim)) if has_ties else rng.normal(size=(n, dim)))
        for n in (size, count)
    )
    queries[2:3], rows[4:5] = 0, 0
    layer.table.assign(keys, rows)
    layer.table.remove(keys[3::7])
    unfiltered = best(layer, queries, k, None, cosine, padding)[1]
    exclude = [[*rng.choice(row, rng.integers(5)), 12345] for row in unfiltered]
    given = as_kind(["ragged", "sparse"][seed % 2], exclude, np.int64)
    scores, found = layer.table.top_k(queries, k, exclude=given, cosine=cosine)
    expected = best(layer, queries, k, exclude, cosine, padding)
    np.testing.assert_array_equal(found, expected[1])
    assert_close(scores, expected[0], 1e-6)


@pytest.mark.parametrize("count", [1, 9])
@pytest.mark.parametrize("scale", [1e-30, 1e-18, 1e18, 1e36])
def test_extreme_rows_rank_rightly_and_nan_never_comes_back(scale, count):
    rng, layer = np.random.default_rng(0), sgd_layer(5)
    rows = rng.normal(size=(500, 5)) * scale
    rows[7], rows[300, 0] = np.nan, np.inf
    layer.table.assign(np.arange(500), rows)
    queries = np.float32(rng.normal(size=(count, 5)))
    np.testing.assert_array_equal(layer.table.top_k(queries, 9)[1], best(layer, queries, 9)[1])


@eager_and_traced
def test_shapes_strings_and_padded_exclusions(run):
    layer = sgd_layer(keep_strings=True, padding_idx="")
    layer.table.assign(["a", "b", "c"], [[1.0], [2.0], [3.0]])

    def search(queries, exclude, k):
        return layer.table.top_k(queries, k, exclude=exclude, strings=True)

    scores, words = run(search)(
        tf.constant([[[1.0], [-1.0]]]), tf.constant([[["c", ""], ["a", "b"]]]), 2
    )
    assert words.numpy().tolist() == [[[b"b", b"a"], [b"c", b""]]]
    assert scores.numpy().tolist() == [[[2, 1], [-3, -np.inf]]]
    assert run(search)(tf.ones(1, tf.bfloat16), None, tf.constant(1))[1].numpy().tolist() == [b"c"]


def test_bad_arguments_are_named():
    table, queries = sgd_layer(2).table, np.ones((3, 2), np.float32)
    refused = ValueError, TypeError, tf.errors.InvalidArgumentError
    for cause, arguments, options in [
        ("dim=2", (np.ones((3, 4)), 1), {}),
        ("`k`", (queries, 0), {}),
        ("at least 1", (queries, tf.constant(-1)), {}),
        ("at most 2", (queries, 2**40), {}),
        ("not finite", (queries * np.nan, 1), {}),
        ("row of keys for each", (queries, 1), {"exclude": [1, 2, 3]}),
        ("row of keys for each", (queries, 1), {"exclude": [[1], [2]]}),
        ("integer or string", (queries, 1), {"exclude": np.ones((3, 1))}),
        ("keep_strings", (queries, 1), {"strings": True}),
    ]:
        with pytest.raises(refused, match=cause):
            table.top_k(*arguments, **options)
    table = sgd_layer(2, keep_strings=True).table
    table.assign([5], [[1, 1]])
    with pytest.raises(tf.errors.FailedPreconditionError, match="no string for the key 5"):
        table.top_k(queries, 1, strings=True)


@eager_and_traced
def test_its_keys_can_be_trained_on_and_its_scores_refuse_a_gradient(run):
    layer, query = sgd_layer(), tf.Variable([[2.0]])
    layer.table.assign([1, 2], [[1.0], [3.0]])

    def gradient(of_scores, source):
        with tf.GradientTape() as tape:
            scores, keys = layer.table.top_k(query, 1)
            loss = scores if of_scores else layer(keys) * query
        return tape.gradient(loss, source)

    assert run(lambda: gradient(False, query))().numpy().item() == 3
    for source in query, layer.trainable_variables:
        with pytest.raises(tf.errors.InvalidArgumentError, match="Look the keys up"):
            run(lambda: gradient(True, source))()  # noqa: B023
    search = run(lambda: layer.table.top_k(query, 1, exclude=[[]]))
    step(layer, lambda: layer(search()[1]) * query)
    assert rows(layer) == {1: [1], 2: [1]}
    assert layer.table.top_k([[1], [1]], 1, exclude=[[1], []])[1].numpy().tolist() == [[2], [1]]


class Recommender(keras.Model):
    def __init__(self, size, **arguments):
        super().__init__()
        self.users, rng = sgd_layer(3, name="users"), np.random.default_rng(0)
        self.items = sgd_layer(3, name="items", keep_strings=True, padding_idx="", **arguments)
        self.users.table.assign(np.arange(9), rng.integers(-2, 3, (9, 3)))
        words = tf.constant([f"item {n}" for n in range(size)], tf.string)
        self.items.table.assign(words, rng.integers(-2, 3, (size, 3)))
        self.built = True

    def call(self, inputs):
        queries, table = self.users(inputs["user"]), self.items.table
        scores, items = table.top_k(queries, 7, exclude=inputs["seen"], strings=True)
        return {
            "scores": scores,
            "items": items,
            "keys": table.top_k(queries, 7)[1],
            "cosines": table.top_k(queries, 7, cosine=True)[0],
            "logits": tf.matmul(queries, table.export()[1], transpose_b=True),
            "all": table.export(strings=True)[0],
        }


@pytest.mark.parametrize("size", [0, 5, 300])
@pytest.mark.parametrize("live", [False, True])
def test_an_export_finds_what_the_table_does(tmp_path, monkeypatch, live, size):
    monkeypatch.setattr(stock_search, "_VALUES_AT_ONCE", 1)
    model, users = Recommender(size), np.arange(10)
    specs = {
        "user": tf.TensorSpec([None], tf.int64),
        "seen": tf.RaggedTensorSpec([None, None], tf.string),
    }
    mxrec.export_model(model, tmp_path, input_signature=[specs], live=live)
    seen = model.items.table.top_k(model.users(users), 3, strings=True)[1]
    seen = tf.RaggedTensor.from_tensor(seen, users % 4)
    expected, served = model({"user": tf.constant(users), "seen": seen}), Model(str(tmp_path), 0)
    if live:
        served.load_rows()
    inputs = {
        "user": users,
        "seen_values": seen.values.numpy(),
        "seen_row_splits": seen.row_splits.numpy(),
    }
    found, _ = served.run(served.signature(DEFAULT), inputs)
    assert_close(found.pop("cosines"), expected.pop("cosines"))
    np.testing.assert_equal(found, {name: x.numpy() for name, x in expected.items()})
