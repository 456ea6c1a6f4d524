"""What a model's preprocessing layers know, which decides the row that an input reads."""

import dataclasses
import json
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

from mxrec._matching import matcher
from mxrec._matching.matcher import Part
from mxrec._matching.naming import Names
from mxrec._tf import keras_internals

_LOOKUPS = layers.StringLookup, layers.IntegerLookup

# Listing a large vocabulary takes seconds. Keras makes a new hash table whenever it changes one.
_listed: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """Stands for a layer's words, bin boundaries or settings of its hash."""

    part: Part
    size: int
    crc32: int


def encode(entries: list[Any]) -> bytes:
    return json.dumps(entries).encode()


def entries_of(layer: keras.Layer) -> list[Any]:
    """Empty for a layer that has not been adapted."""
    if isinstance(layer, layers.Hashing):
        return [json.dumps([layer.num_bins, layer.salt, layer.mask_value], default=str)]
    if isinstance(layer, layers.Discretization):
        bounds = layer.bin_boundaries
        return [] if bounds is None else np.asarray(bounds, np.float32).tolist()
    if layer.lookup_table not in _listed:
        words = layer.get_vocabulary() if int(layer.lookup_table.size()) else []
        _listed[layer.lookup_table] = [w.item() if isinstance(w, np.generic) else w for w in words]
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
    """Words that were added at the end leave the others their numbers."""
    entries = entries_of(layer)
    shared = entries[: saved.size] if isinstance(layer, _LOOKUPS) else entries
    return zlib.crc32(encode(shared)) == saved.crc32


def check(
    model: keras.Layer, names: Names, saved: Sequence[Vocabulary], way_out: str
) -> tuple[list[tuple[keras.Layer, int]], list[Vocabulary]]:
    """Raises if a layer would give its inputs other numbers than the saved one did.

    Returns each layer that is not adapted, with its place in `saved`; and those that no layer has.
    """
    own = _layers_of(model) if saved else []
    places = names.match([names.layer(layer) for layer in own], [each.part for each in saved])
    unused = [each for place, each in enumerate(saved) if place not in places.values()]
    empty = []
    for i, layer in enumerate(own):
        kind = type(layer).__name__
        alike = (
            [saved[places[i]]] if i in places else [x for x in unused if x.part.name.endswith(kind)]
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


def can_fill(layer: keras.Layer) -> bool:
    """The weights of TF-IDF are not kept."""
    return getattr(layer, "output_mode", None) != "tf_idf"


def fill(layer: keras.Layer, text: bytes) -> None:
    if isinstance(layer, _LOOKUPS):
        layer.set_vocabulary(json.loads(text))
    else:
        layer.bin_boundaries = json.loads(text)
