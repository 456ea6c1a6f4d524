"""Copies the part of a traced function that works out some tensors from its arguments alone."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

# It has a resource, but only reads a vocabulary.
_HARMLESS = "LookupTableFindV2"


class Subgraph:
    def __init__(self, graph: Any, arguments: Sequence[tf.Tensor]) -> None:
        self._graph, self._arguments = graph, arguments
        self._captures = {inner.name: outer for outer, inner in graph.captures}
        sources = {*self._captures, *(argument.name for argument in arguments)}
        # For each op that can run again with no effect, the ops that it reads.
        self._reads: dict[tf.Operation, list[tf.Operation]] = {}
        for op in graph.get_operations():
            if any(output.name in sources for output in op.outputs):
                self._reads[op] = []
            elif op.type == _HARMLESS or not (op.op_def.is_stateful or op.type == "Placeholder"):
                reads = [each.op for each in op.inputs]
                if all(each in self._reads for each in reads):
                    self._reads[op] = reads

    def has(self, tensor: Any) -> bool:
        """Whether the tensor is in no branch, and needs no variable, table or random number."""
        return tf.is_symbolic_tensor(tensor) and tensor.op in self._reads

    def copy(self, tensors: Sequence[tf.Tensor], arguments: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Works the tensors out in the current graph, from other arguments and with no checks."""
        needed = self._needed_for(tensor.op for tensor in tensors)
        names = {op.name for op in needed}
        whole = self._graph.as_graph_def()
        part = tf.compat.v1.GraphDef(library=whole.library, versions=whole.versions)
        part.node.extend(node for node in whole.node if node.name in names)
        for node in part.node:
            node.input[:] = [name for name in node.input if not name.startswith("^")]
            node.attr.pop("_class", None)
        given: Mapping[str, Any] = self._captures | {
            old.name: new for old, new in zip(self._arguments, arguments, strict=True)
        }
        inputs = {name: tf.identity(given[name]) for name in given if name.split(":")[0] in names}
        return tf.graph_util.import_graph_def(part, inputs, [tensor.name for tensor in tensors])

    def _needed_for(self, ops: Iterable[tf.Operation]) -> set[tf.Operation]:
        needed = set(ops)
        for op in reversed(self._reads):
            if op in needed:
                needed.update(self._reads[op])
        return needed
