"""Names for a model's variables and tables that another build of the model gives them too.

A path is the names of the layers that hold a part, outermost first. It leaves out the layers that
Keras named, whose numbers count through the whole process, and those that hold the whole model.
"""

import collections
import re
from collections.abc import Hashable, Sequence
from typing import Any

import keras

from mxrec._layers.collection import SparseEmbeddingCollection
from mxrec._layers.embedding import SparseEmbedding
from mxrec._saving.manifest import SavedTable, SavedVariable
from mxrec._table.table import Table
from mxrec._tf import keras_internals
from mxrec._training.anchor import Anchor, dense_variables, tables_of


def without_numbers(name: str) -> str:
    return re.sub(r"_\d+(?![^\W_])", "", name)


def is_unnamed(part: Any) -> bool:
    """Whether a layer or variable has the name that Keras makes from its class."""
    return keras_internals.is_automatic(part.name, type(part))


def _named_layers(model: keras.Layer) -> list[keras.Layer]:
    """Outer ones first, in an order that does not depend on how the model lists them."""
    layers = keras_internals.layers_of(model, keras.Layer)
    sizes = {id(layer): len(set(map(id, layer.variables))) for layer in layers}
    named = [
        layer for layer in layers if sizes[id(layer)] < sizes[id(model)] and not is_unnamed(layer)
    ]
    return sorted(named, key=lambda x: (-sizes[id(x)], without_numbers(x.name), x.name))


def table_paths(model: keras.Layer, tables: Sequence[Table]) -> list[str]:
    """A collection's features count as names too."""
    holders = [(layer.name, layer) for layer in _named_layers(model)]
    collected = keras_internals.layers_of(model, SparseEmbeddingCollection)
    features = [item for each in collected for item in each.features.items()]
    paths = collections.defaultdict(list)
    for name, layer in holders + sorted(features, key=lambda item: str(item[0])):
        for table in tables_of(layer):
            paths[id(table)].append(str(name))
    return ["/".join(paths[id(table)]) for table in tables]


def table_identities(
    model: keras.Layer, own: Sequence[Table], saved: Sequence[SavedTable]
) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """The kind and the path of each table on either side. Its kind is its name, if it has one."""
    unnamed = filter(is_unnamed, keras_internals.layers_of(model, SparseEmbedding))
    stems = {"sparse_embedding", *(re.sub(r"_\d+$", "", layer.name) for layer in unnamed)}

    def kind(name: str) -> str:
        return stem if (stem := re.sub(r"_\d+$", "", name)) in stems else name

    paths = table_paths(model, own)
    return (
        [(kind(table._config.name), path) for table, path in zip(own, paths, strict=True)],
        [(kind(table.name), table.path or "") for table in saved],
    )


def model_variables(model: keras.Layer) -> list[tuple[Any, SavedVariable]]:
    paths = collections.defaultdict(list)
    for layer in _named_layers(model):
        for key in set(map(id, layer.variables)):
            paths[key].append(layer.name)
    return [
        (v, SavedVariable("/".join([*paths[id(v)], "variable" if is_unnamed(v) else v.name]), None))
        for v in dense_variables(model.variables)
    ]


def optimizer_variables(
    optimizer: Any, model: keras.Layer, tables: Sequence[Table]
) -> list[tuple[Any, SavedVariable]]:
    """A slot's owner is numbered among the model's dense variables and then `tables`."""
    parts = [*dense_variables(model.variables), *tables]
    numbers = {id(part): number for number, part in enumerate(parts)}
    owners, named = keras_internals.slot_owners(optimizer), []
    for slot in optimizer.variables:
        owner: Any = owners.get(id(slot))
        number = numbers.get(id(owner._table if isinstance(owner, Anchor) else owner))
        if number is None and isinstance(owner, Anchor):
            continue  # An unsaved table has no gradients to go on from.
        # Keras starts a slot's name with its variable's path, which differs between builds.
        prefix = "" if number is None else owner.path.replace("/", "_") + "_"
        named.append((slot, SavedVariable(without_numbers(slot.name.removeprefix(prefix)), number)))
    return named


def match(
    own: Sequence[tuple[Hashable, str]], saved: Sequence[tuple[Hashable, str]]
) -> list[int | None]:
    """For each of `own`, its place in `saved`, if it has one. Each is a kind and a name.

    Parts of one kind match by name if both sides have the same names, and otherwise by order.
    """
    groups: dict[Hashable, tuple[list[int], list[int]]] = collections.defaultdict(lambda: ([], []))
    for side, parts in enumerate((own, saved)):
        for place, (kind, _) in enumerate(parts):
            groups[kind][side].append(place)
    places: dict[int, int] = {}
    for ours, theirs in groups.values():
        if sorted(own[i][1] for i in ours) == sorted(saved[i][1] for i in theirs):
            ours.sort(key=lambda i: own[i][1])
            theirs.sort(key=lambda i: saved[i][1])
        places.update(zip(ours, theirs, strict=False))
    return [places.get(place) for place in range(len(own))]
