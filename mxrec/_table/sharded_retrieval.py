"""`top_k` and `random_keys` over the shards of all ranks. Each rank asks for its own."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from mxrec._comm.world import joined_world
from mxrec._table.exchanges import send_rows
from mxrec._table.retrieval import Search
from mxrec._tf.in_turn import numpy_in_turn


def _parts(counts: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(np.cumsum([0, *counts]))))


def top_k(
    name: str, search: Search, own_top_k: Callable[[Search], Any]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Every rank searches its shard for the queries of all, and each merges the answers to its own.

    `own_top_k` returns the scores, the keys and the strings.
    """
    op = f"top_k: {name}"

    def share(queries: np.ndarray, k: np.ndarray, excluded: np.ndarray, splits: Any) -> list[Any]:
        world = joined_world()
        counts, ks, rows = zip(
            *world.all_gather(op, (len(queries), int(k), len(splits) - 1)), strict=True
        )
        if len(set(ks)) > 1 or rows != counts:
            raise ValueError(
                f"top_k of table '{name}' needs the same k on every rank, and a row of `exclude` "
                f"for each query. The ranks have k={ks}, {counts} queries and {rows} such rows."
            )
        everyone = [slice(None)] * world.size
        *shared, lengths = (
            send_rows(op, x, everyone) for x in (queries, excluded, np.diff(splits))
        )
        return [*shared, np.cumsum([0, *lengths]), np.array(counts)]

    def merge(counts: np.ndarray, *found: np.ndarray) -> list[np.ndarray]:
        parts, k = _parts(counts.tolist()), found[0].shape[1]
        shape = len(counts), counts[joined_world().rank], k
        chosen = [slice(part.start * k, part.stop * k) for part in parts]
        scores, keys, *strings = (
            np.concatenate(send_rows(op, x.ravel(), chosen).reshape(shape), 1) for x in found
        )
        order = np.lexsort((keys, -scores))[:, :k]
        return [np.take_along_axis(x, order, 1) for x in (scores, *(strings or [keys]))]

    given = [search.queries, search.k, search.excluded, search.splits]
    queries, excluded, splits, counts = numpy_in_turn(share, given, [tf.float32, *[tf.int64] * 3])
    found = own_top_k(
        dataclasses.replace(search, queries=queries, excluded=excluded, splits=splits)
    )
    found = list(found[: 2 + search.strings])
    scores, keys = numpy_in_turn(merge, [counts, *found], [tf.float32, found[-1].dtype])
    return scores, keys


def draw(
    name: str, count: tf.Tensor, own_draw: Callable[[Any], tuple[Any, ...]]
) -> tuple[tf.Tensor, ...]:
    """Each rank picks a shard for each draw, by the shards' weights, and that shard picks the key.

    `own_draw` takes a count. It returns the keys, their weights, the total and a random number.
    """
    op = f"random_keys: {name}"

    def divide(count: np.ndarray, total: np.ndarray, stream: np.ndarray) -> list[np.ndarray]:
        world = joined_world()
        totals = np.array(world.all_gather(op, float(total)))
        random = np.random.default_rng([int(stream) % 2**64, world.rank])
        owners = np.zeros(0, np.int64)
        if totals.sum() > 0:
            owners = random.choice(world.size, int(count), p=totals / totals.sum())
        asked = send_rows(op, np.bincount(owners, minlength=world.size), _parts([1] * world.size))
        return [asked, np.argsort(np.argsort(owners, kind="stable")), totals.sum()]

    def deliver(asked: np.ndarray, order: np.ndarray, *drawn: np.ndarray) -> list[np.ndarray]:
        return [send_rows(op, each, _parts(asked.tolist()))[order] for each in drawn]

    *_, own_total, stream = own_draw(np.int64(0))
    kinds = [tf.int64, tf.int64, tf.float64]
    asked, order, total = numpy_in_turn(divide, [count, own_total, stream], kinds)
    keys, weights, *_ = own_draw(tf.reduce_sum(asked))
    keys, weights = numpy_in_turn(deliver, [asked, order, keys, weights], [keys.dtype, tf.float32])
    return tf.ensure_shape(keys, [None]), tf.ensure_shape(weights, [None]), total, stream
