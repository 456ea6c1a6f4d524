"""The ids and labels that a program's models are given."""

import math

import numpy as np
import tensorflow as tf

from .programs import KEYS, PADDING, SPARSE_RULES, UNTRAINED_KEY
from .ranks import RANKS

SAMPLES, LENGTH = math.lcm(2, RANKS) if RANKS > 2 else 4, 3


def all_keys(model):
    return (*KEYS[model.keys], UNTRAINED_KEY[model.keys])


def key_dtype(model):
    return "string" if model.keys == "strings" else "int64"


def input_lengths(model):
    lengths = {}
    for feature in model.features:
        name = feature.name
        lengths |= {name: 1, f"{name}_rest": LENGTH - 1} if feature.joined else {name: LENGTH}
    return lengths


def input_specs(model):
    specs = {
        name: tf.TensorSpec((None, length), key_dtype(model), name)
        for name, length in input_lengths(model).items()
    }
    return specs["a"] if model.is_sequential else specs


def training_data(model, rng, train):
    """The inputs and labels of all steps, one batch after another."""

    def ids(table):
        keys = KEYS[model.keys]
        if table.rule.name in SPARSE_RULES:
            keys = [keys[i] for i in rng.permutation(len(keys))[:3]]
        # Under the other rules a dense row moves at every step, so each batch names every key.
        return [bag for _ in range(train.steps) for bag in _bags(rng, keys, table.padding)]

    labels = rng.normal(size=(train.steps * SAMPLES, 1)).astype(np.float32)
    if train.overflow:
        labels[SAMPLES] = np.inf
    return _inputs(model, ids), tf.constant(labels)


def probe(model, rng):
    """Inputs that name every key, and one that is never trained."""
    return _inputs(model, lambda table: _bags(rng, all_keys(model), table.padding))


def split(data, size):
    for start in range(0, len(data[1]), size):
        yield tf.nest.map_structure(lambda x, start=start: x[start : start + size], data)


def _bags(rng, keys, padding):
    """They hold each key. None starts with padding, since a masked mean of nothing is NaN."""
    ids = [keys[i] for i in rng.permutation(len(keys))]
    while len(ids) < SAMPLES * LENGTH:
        pads = padding and len(ids) >= SAMPLES and rng.random() < 0.5
        ids.append(PADDING if pads else keys[rng.integers(len(keys))])
    return [ids[sample::SAMPLES] for sample in range(SAMPLES)]


def _inputs(model, ids_for):
    inputs = {}
    for feature in model.features:
        ids, name = (
            tf.constant(ids_for(model.tables[feature.table]), key_dtype(model)),
            feature.name,
        )
        inputs |= {name: ids[:, :1], f"{name}_rest": ids[:, 1:]} if feature.joined else {name: ids}
    return inputs["a"] if model.is_sequential else inputs
