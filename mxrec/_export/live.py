"""An export whose graph reads mxrec's own tables, which a server fills and keeps fresh.

The rows lie in a file beside the graph, as a checkpoint's do, so neither side holds them twice.
"""

import collections
import dataclasses
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from mxrec._bags.kernels import ExportedTables
from mxrec._base.arguments import INT64_MAX
from mxrec._checkpoint import arrays, blocks, files
from mxrec._comm import together
from mxrec._config import optimizer_spec
from mxrec._config.table_config import Storage, Thresholds
from mxrec._export import description
from mxrec._export.gathering import gathered
from mxrec._export.publishing import LIVE_ROWS
from mxrec._keras.matching import vocabularies
from mxrec._keras.matching.naming import Names, saved_tables_of
from mxrec._table import table_state
from mxrec._table.core import TableCore
from mxrec._table.retrieval import Search, strings_lacking
from mxrec._tf import keras_internals


def _storage_of(table: TableCore) -> dict[str, Any]:
    """A server holds whatever the trainer saved, so its table has no bound and evicts nothing."""
    storage = table.config.storage
    on_ssd = storage.mode == "SSD"
    return {
        "row_dtype": storage.row_dtype,
        "keep_strings": storage.keep_strings,
        "device_vocabulary_size": None,
        "host_vocabulary_size": storage.host_vocabulary_size * on_ssd,
        "ssd_vocabulary_size": (INT64_MAX - storage.host_vocabulary_size) * on_ssd,
        "ssd_data_path": storage.ssd_data_path,
        "when_full": "error",
        "count_keys": False,
    }


class _StandIn(TableCore):
    """An empty table in one process, which the export's graph reads in place of a trained one."""

    is_frozen = True

    def __init__(self, table: TableCore) -> None:
        config = dataclasses.replace(
            table.config,
            storage=Storage(**_storage_of(table)),
            admission=Thresholds(None, None, 1),
            optimizer=optimizer_spec.parse(None),
        )
        super().__init__(config)
        self.reads_strings = False

    def top_k(self, search: Search) -> tuple[tf.Tensor, tf.Tensor]:
        self.reads_strings |= search.strings
        return super().top_k(search)

    def export(self, strings: bool) -> tuple[tf.Tensor, tf.Tensor]:
        self.reads_strings |= strings
        return super().export(strings)


class _Resource(tf.saved_model.experimental.TrackableResource):
    def __init__(self, table: TableCore) -> None:
        super().__init__(device="CPU")
        self._table, self._resource_handle = table, table.handle

    def _create_resource(self) -> tf.Tensor:
        return self._table.create(awaits_rows=True)


class LiveTables:
    """The tables of a live export. Every rank must call `write` or `contribute`."""

    def __init__(self, model: keras.Layer, tables: Sequence[TableCore]) -> None:
        self._model, self._tables = model, tables
        self._stand_ins = {table: _StandIn(table) for table in tables}
        self.kernels = ExportedTables(self._stand_ins)
        self._keys, self._pieces = collections.Counter[Any](), collections.Counter[Any]()
        self._strings = collections.Counter[Any]()
        self._blocks = self._gather()

    def _gather(self) -> Iterator[Mapping[str, Any]]:
        for table in self._tables:
            version, row_dtype = int(table.stats().version), table.config.storage.row_dtype
            # The piece past the table's end has no rows, but has what initial values depend on.
            empty = table_state.piece_at(table, INT64_MAX, 1, rows_only=True)[0]
            empty = arrays.without_gradients({name: x.numpy() for name, x in empty.items()})
            empty["optimizer"] = empty["optimizer"][:0]  # No state comes with these rows.
            self._pieces[table] += 1
            yield empty
            for piece in gathered(table, version, with_rows=True):
                self._pieces[table] += 1
                self._keys[table] += len(rows := piece.pop("rows"))
                self._strings[table] += len(piece.get("string_keys", ()))
                if row_dtype == "float32":
                    yield empty | piece | {"values": rows}
                else:
                    yield empty | piece | {f"{row_dtype}_values": rows.view(np.uint16)}

    def contribute(self) -> None:
        """Does this rank's part of the exchanges that are left, even after a failure."""
        if together.rank_and_size()[1] > 1:
            collections.deque(self._blocks, 0)

    def write(self, stage: str, module: tf.Module, step: int, _endpoints: Any) -> None:
        """Writes the rows into `stage`, and adds to the module all that the server needs."""
        folder, name = posixpath.split(f"{stage}/{LIVE_ROWS}")
        files.make_folder(folder)
        rows, names = blocks.write(folder, name, self._blocks), Names(self._model)
        for table, stand_in in self._stand_ins.items():
            if stand_in.reads_strings and (lacking := self._keys[table] - self._strings[table]):
                raise strings_lacking(table.name, lacking)
        followed, variables = saved_tables_of(self._model), names.variables()
        tables = [
            description.ExportedTable(
                table.name,
                self._keys[table],
                _storage_of(table) | {"dim": table.config.dim},
                self._pieces[table],
                names.identity(table) if table in followed else None,
                self._stand_ins[table].reads_strings,
                sorted(table.erased),
            )
            for table in self._tables
        ]
        words = [each for each, _ in vocabularies.describe(self._model, names)]
        live = description.Live(rows, names.rules, [part for _, part in variables], words)
        description.attach(
            module,
            description.Description(step, tables, live),
            tables=[_Resource(table) for table in self._stand_ins.values()],
            dense=[keras_internals.uncast_value(variable) for variable, _ in variables],
        )

    def custom_parts(self, function: Any) -> list[str]:
        """Names what a traced function uses that the export cannot hold."""
        captured = set(map(id, function.captured_inputs))
        return [f"table '{x.name}' directly" for x in self._tables if id(x.handle) in captured]

    def free(self) -> None:
        """The stand-ins hold no rows."""
