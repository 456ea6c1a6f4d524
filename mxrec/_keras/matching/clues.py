"""Finds clues in a model's structure that tell its unnamed layers apart."""

import collections
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from mxrec._checkpoint.matcher import Clues
from mxrec._keras.anchor import Anchor
from mxrec._tf import keras_internals

# If more inputs than this feed a layer, its clues are a sample of them, the same in every build.
_MOST_CLUES = 16


def is_unnamed(part: Any) -> bool:
    """Returns whether a layer or variable has the name that Keras makes from its class."""
    return keras_internals.is_automatic(part.name, type(part))


class Structure:
    """The clues of each layer of one model. See `matcher.Part`."""

    def __init__(self, model: keras.Layer) -> None:
        self.layers = keras_internals.layers_of(model, keras.Layer)
        self.sizes = {id(layer): len(set(map(id, layer.variables))) for layer in self.layers}
        self._whole = self.sizes[id(model)]
        self._found: dict[int, dict[str, set[str]]] = collections.defaultdict(
            lambda: collections.defaultdict(set)
        )
        self._follow_inputs(model, [])
        self._follow_attributes(model, "", set())
        for layer in self.layers:
            if (graph := keras_internals.graph_of(layer)) is not None:
                self._follow_outputs(graph)

    def clues(self, layer: keras.Layer) -> Clues:
        return {
            kind: sorted(sorted(names, key=lambda name: zlib.crc32(name.encode()))[:_MOST_CLUES])
            for kind, names in self._found[id(layer)].items()
            if names
        }

    def holds_all(self, layer: keras.Layer) -> bool:
        """Returns whether the layer holds all of the model's variables.

        Such a layer's name is no clue, so a model still matches after it is wrapped in another.
        """
        return self.sizes[id(layer)] == self._whole

    def _follow_inputs(self, layer: Any, given: list[set[str]]) -> set[str]:
        """Records which named inputs and layers feed a layer, and returns those of its output.

        `given` has the names that feed each of the layer's arguments.
        """
        fed: set[str] = set().union(*given)
        if (graph := keras_internals.graph_of(layer)) is not None:
            fed = self._follow_graph(graph, given, self.holds_all(layer))
        elif isinstance(layer, keras.Layer):
            # Only a table's ids count. Its other arguments, weights and timestamps, are often
            # shared by many tables.
            is_table = any(isinstance(v, Anchor) for v in keras_internals.own_variables(layer))
            for inner in keras_internals.layers_of(layer, keras.Layer):
                self._found[id(inner)]["input"].update(*(given[:1] if is_table else given))
        names_itself = isinstance(layer, keras.Layer) and not is_unnamed(layer)
        return fed | {layer.name} if names_itself else fed

    def _follow_graph(self, graph: Any, given: list[set[str]], is_whole: bool) -> set[str]:
        feeding: dict[int, set[str]] = {}
        inputs = _named(graph.input)
        for place, (tensor, own) in enumerate(inputs):
            outer = given[place] if len(given) == len(inputs) else set().union(*given)
            feeding[id(tensor)] = (own or outer) if is_whole else (outer or own)
        for node in keras_internals.calls_in(graph):
            if node.input_tensors:
                arguments = [feeding.get(id(tensor), set()) for tensor in node.input_tensors]
                result = self._follow_inputs(node.operation, arguments)
                feeding |= dict.fromkeys(map(id, node.outputs), result)
        return set().union(*(feeding.get(id(tensor), ()) for tensor in graph.outputs))

    def _follow_outputs(self, graph: Any) -> None:
        outputs = _named(graph.output)
        reached: dict[int, set[int]] = collections.defaultdict(set)
        for place, (tensor, _) in enumerate(outputs):
            reached[id(tensor)].add(place)
        for node in reversed(keras_internals.calls_in(graph)):
            places: set[int] = set().union(*(reached[id(tensor)] for tensor in node.outputs))
            for tensor in node.input_tensors:
                reached[id(tensor)] |= places
            if len(places) < len(outputs) and isinstance(node.operation, keras.Layer):
                for inner in keras_internals.layers_of(node.operation, keras.Layer):
                    self._found[id(inner)]["output"].update(*(outputs[i][1] for i in places))

    def _follow_attributes(self, layer: keras.Layer, path: str, above: set[int]) -> None:
        if id(layer) in above:
            return
        if self.holds_all(layer):
            path = ""
        self._found[id(layer)]["attribute"].update(filter(None, [path]))
        names = collections.defaultdict(list)
        for attribute, value in keras_internals.user_attributes(layer).items():
            for name, inner in _layers_in(value, attribute):
                names[id(inner)].append(f"{path}/{name}" if path else name)
        for inner in keras_internals.sublayers(layer):
            for name in names.get(id(inner), [path]):
                self._follow_attributes(inner, name, above | {id(layer)})


def _layers_in(value: Any, name: str) -> Iterator[tuple[str, keras.Layer]]:
    """Yields each layer in `value` with its path, which has dict keys but no list indices."""
    if isinstance(value, keras.Layer):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _layers_in(item, f"{name}/{key}")
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _layers_in(item, name)


def _named(tensors: Any) -> list[tuple[Any, set[str]]]:
    """Returns a model's inputs or outputs, each with the name that the user gave it, if any."""
    named = []
    for path, tensor in keras.tree.flatten_with_path(tensors):
        keys = [key for key in path if isinstance(key, str)]
        layer = keras_internals.operation_of(tensor)
        is_made_up = is_unnamed(layer) or keras_internals.is_stand_in(layer)
        named.append((tensor, set(keys[-1:] or ([] if is_made_up else [layer.name]))))
    return named
