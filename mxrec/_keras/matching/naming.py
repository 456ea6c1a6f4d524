"""Describes a model's variables, tables and lookup layers in a way that any build of it shares.

A path is the names of the layers that hold a part, outermost first. It leaves out the layers that
Keras named, whose numbers count through the whole process, and those that hold the whole model.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from mxrec._checkpoint import matcher
from mxrec._checkpoint.manifest import Identity
from mxrec._checkpoint.matcher import Clues, Part
from mxrec._keras.anchor import Anchor, dense_variables, tables_of
from mxrec._keras.matching.clues import Structure, is_unnamed
from mxrec._table.core import TableCore
from mxrec._tf import keras_internals


def _stem(name: str) -> str:
    return re.sub(r"_\d+$", "", name)


def _title(name: str, clues: Clues) -> str:
    for kind in ("feature", "tower", "attribute", "input"):
        if 0 < len(clues.get(kind, ())) <= 2:
            return f"{name} (of {kind} {' and '.join(map(repr, clues[kind]))})"
    return name


def variable_part(name: str, clues: Clues, shape: Sequence[int]) -> Part:
    return Part(name, clues, list(shape), repr(name) if "/" in name else _title(repr(name), clues))


@dataclasses.dataclass(frozen=True)
class NameRules:
    """Which names Keras makes up in one model. With these, its parts match without the model."""

    layer_stems: list[str]
    table_stems: list[str]

    @functools.cached_property
    def _counters(self) -> re.Pattern[str]:
        stems = "|".join(map(re.escape, self.layer_stems))
        return re.compile(rf"(?<![^\W_])({stems})_\d+(?![^\W_])")

    def match(self, own: Sequence[Part], saved: Sequence[Part]) -> dict[int, int]:
        """A name such as `forward_gru_2` has Keras's counter in it, and `task_2` has not."""
        return matcher.match(own, saved, lambda name: self._counters.sub(r"\1", name))

    def table_part(self, identity: Identity) -> Part:
        part = identity.part(self.table_stems)
        return dataclasses.replace(part, title=_title(part.title, part.clues))


class Names:
    """The parts of one model."""

    def __init__(self, model: keras.Layer) -> None:
        self._model, self._structure = model, Structure(model)
        layers, sizes = self._structure.layers, self._structure.sizes
        named = [x for x in layers if not (self._structure.holds_all(x) or is_unnamed(x))]
        # Outer ones first, in an order that does not depend on how the model lists them.
        self._named = sorted(named, key=lambda x: (-sizes[id(x)], _stem(x.name), x.name))
        self._paths = collections.defaultdict(list)
        for layer in self._named:
            inside = [*layer.variables, *keras_internals.layers_of(layer, keras.Layer)]
            for key in set(map(id, inside)):
                self._paths[key].append(layer.name)
        # Of layers that hold the same variables, the inner ones come later.
        outer_first = sorted(layers, key=lambda layer: -sizes[id(layer)])
        self._owners = {id(v): layer for layer in outer_first for v in layer.variables}
        self._anchors = {v.table: v for v in model.variables if isinstance(v, Anchor)}
        self._features = collections.defaultdict(list)
        for members in (getattr(layer, "features", None) for layer in layers):
            for feature, member in members.items() if isinstance(members, Mapping) else ():
                self._features[id(getattr(member, "_core", None))].append(str(feature))
        numbered = {_stem(table.name) for table in self._anchors if not table.labels["name"]}
        stems = {keras_internals.automatic_stem(type(layer)) for layer in layers}
        self.rules = NameRules(sorted(stems), sorted({"sparse_embedding", *numbered}))
        self.match = self.rules.match

    def variables(self) -> list[tuple[Any, Part]]:
        return [(v, self._variable(v)) for v in dense_variables(self._model.variables)]

    def _variable(self, variable: Any) -> Part:
        name = "variable" if is_unnamed(variable) else variable.name
        path = "/".join([*self._paths[id(variable)], name])
        return variable_part(path, self.clues(variable), variable.shape)

    def clues(self, variable: Any) -> Clues:
        return self._structure.clues(self._owners[id(variable)])

    def layer(self, layer: keras.Layer) -> Part:
        """One that has no variables."""
        path = "/".join([*self._paths[id(layer)], type(layer).__name__])
        return variable_part(path, self._structure.clues(layer), ())

    def table_path(self, table: TableCore) -> str:
        """The features of the model's collections count as names too."""
        return "/".join(
            [*self._paths[id(self._anchors[table])], *sorted(self._features[id(table)])]
        )

    def identity(self, table: TableCore) -> Identity:
        return Identity(
            name=table.name,
            dim=table.config.dim,
            is_numbered=not table.labels["name"],
            path=self.table_path(table),
            features=sorted(table.labels["features"]),
            clues=self.clues(self._anchors[table]),
        )

    def table(self, table: TableCore) -> Part:
        return self.rules.table_part(self.identity(table))

    def match_tables(
        self, tables: Sequence[TableCore], saved: Sequence[Identity]
    ) -> tuple[list[Part], list[Part], dict[int, int]]:
        """Returns the parts of both sides, and the place in `saved` of each table that has one."""
        own, theirs = list(map(self.table, tables)), list(map(self.rules.table_part, saved))
        if any(table.path is None for table in saved):  # Version 1 has only their names.
            own = [dataclasses.replace(part, clues={}) for part in own]
        return own, theirs, self.match(own, theirs)


def saved_tables_of(model: keras.Layer) -> list[TableCore]:
    return [table for table in tables_of(model) if table.config.is_save]
