"""`tf.train.Checkpoint`, as a whole model goes into it and comes out. See by_position.py.

The model's description is the name of an edge in the file's graph of objects. The edge leads to no
value, so files with and without it pass the same assertions.
"""

import collections
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from mxrec._matching import by_position
from mxrec._matching.naming import saved_tables_of
from mxrec._table.table import Table
from mxrec._tf import keras_internals, tf_internals

_EDGE = "mxrec parts "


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
        return self._members

    def _lookup_dependency(self, name: str, *_: Any, **__: Any) -> Any:
        return self._members.get(name)


_NOTHING = _Holder()


def _children(part: Any, stock: Callable[..., Mapping[str, Any]]) -> dict[str, Any]:
    if not isinstance(part, keras.Layer):
        return dict(part._trackable_children())
    children = dict(stock(part))
    if not saved_tables_of(part):
        return children
    attributes = keras_internals.user_attributes(part).items()
    # Set past Keras and TensorFlow, which would both track it.
    holder = vars(part).setdefault("_self_mxrec_holder", _Holder())
    return children | holder.update(item for item in attributes if item[0] not in children)


def _paths(model: keras.Layer, stock: Callable[..., Mapping[str, Any]]) -> dict[int, list[str]]:
    """The edges that lead to each variable, other than through an optimizer."""
    paths: dict[int, list[str]] = {id(model): []}
    reached = [model]  # keeps the holders alive, whose ids would otherwise be reused
    for part in reached:
        for name, child in _children(part, stock).items():
            if id(child) not in paths and not isinstance(child, keras.optimizers.Optimizer):
                paths[id(child)] = [*paths[id(part)], name]
                reached.append(child)
    return {id(part): paths[id(part)] for part in reached if isinstance(part, keras.Variable)}


def shows_all_layers(stock: Callable[..., Any]) -> Callable[..., Any]:
    """TensorFlow would miss a table in a list or a dict, and would not know what each layer is."""

    def children(self: Any, save_type: Any = "checkpoint", **keywords: Any) -> Any:
        is_plain = save_type != "checkpoint" or not keras_internals.sublayers(self)
        if is_plain or not saved_tables_of(self):
            return stock(self, save_type, **keywords)
        found = _children(self, stock)
        with tf.init_scope():
            found[_EDGE + by_position.describe(self, _paths(self, stock))] = _NOTHING
        return found

    return children


def checks_models(stock: Callable[..., Any]) -> Callable[..., Any]:
    """TensorFlow matches layers by order, and tells no table whether the optimizer is restored."""

    def read(self: Any, save_path: Any, *arguments: Any, **keywords: Any) -> Any:
        if not _has_table(self):
            return stock(self, save_path, *arguments, **keywords)
        self.sync()  # It may still be writing that file.
        nodes = tf_internals.objects_in_checkpoint(save_path)
        bound = _bound(self, nodes) if nodes else []
        places = {id(part): node for node, part in bound}
        checked: set[int] = set()
        for node, part in bound:
            edges = (edge.local_name for edge in nodes[node].children)
            description = next((e.removeprefix(_EDGE) for e in edges if e.startswith(_EDGE)), None)
            if description and isinstance(part, keras.Layer) and id(part) not in checked:
                checked.update(map(id, keras_internals.layers_of(part, keras.Layer)))
                with tf.init_scope():
                    faults = by_position.misplaced(
                        part,
                        places,
                        description,
                        functools.partial(_follow, nodes, node),
                    )
                if faults:
                    raise by_position.refusal(faults)
        status = stock(self, save_path, *arguments, **keywords)
        if any(isinstance(part, keras.optimizers.Optimizer) for _, part in bound):
            for table in (part for _, part in bound if isinstance(part, Table)):
                table._take_saved_rate()
        return status

    return read


def _has_table(checkpoint: tf.train.Checkpoint) -> bool:
    """It stops at layers, whose children take longer to list than their tables."""
    reached, seen = [tf_internals.root_of(checkpoint), checkpoint], set()
    for part in reached:
        if isinstance(part, Table) or (isinstance(part, keras.Layer) and saved_tables_of(part)):
            return True
        if id(part) not in seen and not isinstance(part, keras.Layer):
            seen.add(id(part))
            reached += tf.train.TrackableView.children(part).values()
    return False


def _bound(checkpoint: tf.train.Checkpoint, nodes: Any) -> list[tuple[int, Any]]:
    """Each node of the file with the object that TensorFlow will give it to, breadth first."""
    root = tf_internals.root_of(checkpoint)
    bound, waiting = {0: root}, collections.deque([0])
    while waiting:
        part = bound[node := waiting.popleft()]
        children = tf.train.TrackableView.children(part)
        if node == 0 and root is not checkpoint:
            children = tf.train.TrackableView.children(checkpoint) | children
        for edge in nodes[node].children:
            if edge.node_id not in bound and edge.local_name in children:
                bound[edge.node_id] = children[edge.local_name]
                waiting.append(edge.node_id)
    return list(bound.items())


def _follow(nodes: Any, node: int, path: list[str]) -> int:
    for name in path:
        node = next((e.node_id for e in nodes[node].children if e.local_name == name), node)
    return node
