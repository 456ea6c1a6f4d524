"""Describes a model in a `tf.train.Checkpoint`, and checks that on restore. See by_position.py.

The description is stored as the name of an edge in the file's graph of objects. The edge leads to
no value, so files with and without it pass the same assertions.
"""

import collections
import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from mxrec._base.runtime import set_to
from mxrec._keras.anchor import Anchor
from mxrec._keras.matching import by_position
from mxrec._keras.matching.naming import saved_tables_of
from mxrec._table.table import Table, core_of
from mxrec._tf import keras_internals, tf_internals

_EDGE = "mxrec parts "
_CONTAINER = "mxrec container"  # an edge that marks the node of a list or a dict


class _Holder(tf_internals.Trackable):
    """Shows TensorFlow the layers and variables in lists and dicts.

    TensorFlow asks for an object's children many times, and must get the same objects.
    """

    def __init__(self) -> None:
        self._members: dict[str, Any] = {}

    def update(self, items: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        members = {}
        for key, value in items:
            if isinstance(value, keras.Layer | keras.Variable):
                members[str(key)] = value
            elif isinstance(value, Mapping | list | tuple):
                old = self._members.get(str(key))
                inner = old if isinstance(old, _Holder) else _Holder()
                if inner.update(value.items() if isinstance(value, Mapping) else enumerate(value)):
                    members[str(key)] = inner
        self._members = members
        return members

    def _trackable_children(self, *_: Any, **__: Any) -> dict[str, Any]:
        return self._members and {**self._members, _CONTAINER: _NOTHING}

    def _lookup_dependency(self, name: str, *_: Any, **__: Any) -> Any:
        return self._members.get(name)


_NOTHING = _Holder()


# Set while this module walks a model's objects itself, and needs no description of each.
_is_walking = contextvars.ContextVar("is walking", default=False)


def _children(part: Any) -> dict[str, Any]:
    # TensorFlow refuses to list a container that it could not save, but restores around it.
    with set_to(_is_walking, True), contextlib.suppress(ValueError):
        return dict(tf.train.TrackableView.children(part))
    return {}


def _paths(model: keras.Layer) -> dict[int, list[str]]:
    """Returns the edges that lead to each variable or table, other than through an optimizer."""
    paths: dict[int, list[str]] = {id(model): []}
    reached = [model]
    for part in reached:
        for name, child in _children(part).items():
            if id(child) not in paths and not isinstance(child, keras.optimizers.Optimizer):
                paths[id(child)] = [*paths[id(part)], name]
                reached.append(child)
    return _by_variable(model, paths)


def _by_variable(model: keras.Layer, places: Mapping[int, Any]) -> dict[int, Any]:
    """Maps each variable's `id` to its place. An anchor gets the place of its table."""
    parts = {id(v): id(v.public if isinstance(v, Anchor) else v) for v in model.variables}
    return {variable: places[part] for variable, part in parts.items() if part in places}


def show_all_layers(
    stock: Callable[..., Any], self: Any, save_type: Any = "checkpoint", **keywords: Any
) -> Any:
    """Adds a layer's lists and dicts, and its description, to the children that it checkpoints.

    TensorFlow would otherwise miss a table in a list or a dict, and not record what each layer is.
    """
    found = stock(self, save_type, **keywords)
    is_plain = save_type != "checkpoint" or not keras_internals.sublayers(self)
    if is_plain or not saved_tables_of(self):
        return found
    attributes = keras_internals.user_attributes(self).items()
    # This bypasses `__setattr__`, in which Keras and TensorFlow would both track the holder.
    holder = vars(self).setdefault("_self_mxrec_holder", _Holder())
    found = {**found, **holder.update(item for item in attributes if item[0] not in found)}
    if not _is_walking.get():
        with tf.init_scope():
            found[_EDGE + by_position.describe(self, _paths(self))] = _NOTHING
    return found


def check_models(
    stock: Callable[..., Any], self: Any, save_path: Any, *arguments: Any, **keywords: Any
) -> Any:
    """Checks the file's descriptions against the models, and then lets TensorFlow restore them.

    TensorFlow matches layers by order alone. Nor does it tell a table whether the optimizer was
    restored, so this function restores the tables' learning rates if it was.
    """
    if not _may_have_table(self):
        return stock(self, save_path, *arguments, **keywords)
    self.sync()  # An asynchronous checkpoint may still be writing that file.
    nodes = tf_internals.objects_in_checkpoint(save_path)
    bound = _bound(self, nodes) if nodes else []
    places = {id(part): node for node, part in bound}
    checked: set[int] = set()
    for node, part in bound:
        edges = (edge.local_name for edge in nodes[node].children)
        description = next((e.removeprefix(_EDGE) for e in edges if e.startswith(_EDGE)), None)
        if description and isinstance(part, keras.Layer) and id(part) not in checked:
            _require_containers(part, description, nodes, node, {n for n, _ in bound})
            checked.update(map(id, keras_internals.layers_of(part, keras.Layer)))
            with tf.init_scope():
                faults = by_position.misplaced(
                    part,
                    _by_variable(part, places),
                    description,
                    functools.partial(_follow, nodes, node),
                )
            if faults:
                raise by_position.refusal(faults)
    status = stock(self, save_path, *arguments, **keywords)
    if any(isinstance(part, keras.optimizers.Optimizer) for _, part in bound):
        for table in (part for _, part in bound if isinstance(part, Table)):
            core_of(table).take_saved_rate()
    return status


def _require_containers(
    model: keras.Layer, description: str, nodes: Any, node: int, bound: set[int]
) -> None:
    """Raises if an unbuilt model has yet to create a table that was saved in a list or a dict.

    TensorFlow restores a layer that is created later only if it is assigned to an attribute.
    """
    for path in by_position.positions_of_tables(description) if not model.built else ():
        steps = [_follow(nodes, node, path[:length]) for length in range(1, len(path))]
        is_container = (any(e.local_name == _CONTAINER for e in nodes[n].children) for n in steps)
        if any(is_container) and steps[-1] not in bound:
            raise ValueError(
                f"'{model.name}' is not built, and the checkpoint has a table in one of its lists "
                "or dicts, which would never be restored. Build the model first."
            )


def _may_have_table(checkpoint: tf.train.Checkpoint) -> bool:
    """Returns whether the checkpoint's objects include a table, or a layer that is not built.

    The search does not descend into layers, whose children take longer to list than their tables.
    """
    reached, seen = [tf_internals.root_of(checkpoint), checkpoint], set()
    for part in reached:
        if isinstance(part, Table) or (
            isinstance(part, keras.Layer) and (saved_tables_of(part) or not part.built)
        ):
            return True
        if id(part) not in seen and not isinstance(part, keras.Layer):
            seen.add(id(part))
            reached += _children(part).values()
    return False


def _bound(checkpoint: tf.train.Checkpoint, nodes: Any) -> list[tuple[int, Any]]:
    """Pairs each node of the file with the object that TensorFlow restores it to, breadth first."""
    root = tf_internals.root_of(checkpoint)
    bound, waiting = {0: root}, collections.deque([0])
    while waiting:
        part = bound[node := waiting.popleft()]
        children = _children(part)
        if node == 0 and root is not checkpoint:
            children = _children(checkpoint) | children
        for edge in nodes[node].children:
            if edge.node_id not in bound and edge.local_name in children:
                bound[edge.node_id] = children[edge.local_name]
                waiting.append(edge.node_id)
    return list(bound.items())


def _follow(nodes: Any, node: int, path: list[str]) -> int:
    for name in path:
        node = next((e.node_id for e in nodes[node].children if e.local_name == name), node)
    return node
