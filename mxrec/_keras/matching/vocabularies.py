"""Saves and checks the vocabularies of preprocessing layers, which decide an input's row."""

import json
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from mxrec._checkpoint import matcher
from mxrec._checkpoint.manifest import Vocabulary
from mxrec._keras.matching.naming import Names
from mxrec._tf import keras_internals

_LOOKUPS = layers.StringLookup, layers.IntegerLookup

# Listing a large vocabulary takes seconds. Keras makes a new hash table whenever it changes one.
_listed: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def encode(entries: list[Any]) -> bytes:
    return json.dumps(entries).encode()


def entries_of(layer: keras.Layer) -> list[Any]:
    """Returns a layer's vocabulary, bin boundaries or hash settings, as a list.

    A vocabulary starts with the index of its first word. The list is empty if the layer has not
    been adapted.
    """
    if isinstance(layer, layers.Hashing):
        return [json.dumps([layer.num_bins, layer.salt, layer.mask_value], default=str)]
    if isinstance(layer, layers.Discretization):
        bounds = layer.bin_boundaries
        return [] if bounds is None else np.asarray(bounds, np.float32).tolist()
    if not int(layer.lookup_table.size()):
        return []
    if layer.lookup_table not in _listed:
        words, numbers = (tensor.numpy() for tensor in layer.lookup_table.export())
        words, numbers = (numbers, words) if layer.invert else (words, numbers)
        # A word need not be text in any encoding, and Latin-1 keeps every byte.
        entries = [
            w.decode("latin-1") if isinstance(w, bytes) else w
            for w in words[np.argsort(numbers)].tolist()
        ]
        _listed[layer.lookup_table] = [int(numbers.min()), *entries]
    return _listed[layer.lookup_table]


def _layers_of(model: keras.Layer) -> list[keras.Layer]:
    return keras_internals.layers_of(model, (*_LOOKUPS, layers.Discretization, layers.Hashing))


def describe(model: keras.Layer, names: Names) -> list[tuple[Vocabulary, bytes]]:
    found = []
    for layer in _layers_of(model):
        if entries := entries_of(layer):
            text = encode(entries)
            found.append((Vocabulary(names.layer(layer), len(entries), zlib.crc32(text)), text))
    return found


def _agrees(layer: keras.Layer, saved: Vocabulary) -> bool:
    """Returns whether the layer agrees with the saved one. It may have more words at the end."""
    entries = entries_of(layer)
    shared = entries[: saved.size] if isinstance(layer, _LOOKUPS) else entries
    return zlib.crc32(encode(shared)) == saved.crc32


def check(
    model: keras.Layer, names: Names, saved: Sequence[Vocabulary], way_out: str, is_same_model: bool
) -> tuple[list[tuple[keras.Layer, int]], list[Vocabulary]]:
    """Raises if a layer would map its inputs to other indices than the saved one did.

    `is_same_model` says that all weights fit. A layer that has been renamed must then agree too.

    Returns two lists: each layer that is not adapted, with its place in `saved`; and the saved
    vocabularies that no layer has.
    """
    own = _layers_of(model) if saved else []
    places = names.match([names.layer(layer) for layer in own], [each.part for each in saved])
    unused = [each for place, each in enumerate(saved) if place not in places.values()]
    empty = []
    for i, layer in enumerate(own):
        kind = type(layer).__name__
        alike = (
            [saved[places[i]]]
            if i in places
            else [x for x in unused if is_same_model and x.part.name.endswith(kind)]
        )
        if not entries_of(layer):
            empty += [(layer, places[i])] if i in places else []
        elif alike and not any(_agrees(layer, each) for each in alike):
            raise ValueError(
                f"Layer '{layer.name}' numbers its inputs otherwise than "
                f"{matcher.listed([each.part for each in alike])} did when the weights were saved, "
                f"so they would read each other's rows. {way_out}"
            )
    return empty, [each for each in unused if not any(_agrees(layer, each) for layer in own)]


def can_fill(layer: keras.Layer, entries: list[Any]) -> bool:
    """Returns whether `fill` can restore the layer.

    It cannot under TF-IDF, whose weights are not saved, or if the first word has another index.
    """
    if not isinstance(layer, _LOOKUPS):
        return True
    return layer.output_mode != "tf_idf" and entries[0] == keras_internals.first_word_number(layer)


def fill(layer: keras.Layer, entries: list[Any]) -> None:
    if not isinstance(layer, _LOOKUPS):
        layer.bin_boundaries = entries
    elif isinstance(layer, layers.StringLookup):
        layer.set_vocabulary(np.array([word.encode("latin-1") for word in entries[1:]], object))
    else:
        layer.set_vocabulary(entries[1:])
