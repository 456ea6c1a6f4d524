"""The array that `get_weights` returns for a table."""

from typing import Any, NoReturn

import numpy as np

TICKET_SIZE = 4096  # kTicketSize in cc/core/training/ticket.h

HOW_TO_COPY = (
    "To copy a table, pass the unchanged result of get_weights() to set_weights(). To store it, "
    "pickle that result, or use a .keras or .weights.h5 file or mxrec.save_checkpoint."
)


def refuse_plain(what: str, table_name: str) -> NoReturn:
    raise ValueError(f"{what} cannot hold the rows of table '{table_name}'. {HOW_TO_COPY}")


def refuse_index(table_name: str) -> NoReturn:
    raise TypeError(
        f"The weight of table '{table_name}' only stands for its rows, and holds none. Read them "
        "with layer.table.lookup(ids) or layer.table.export()."
    )


class TableWeights(np.ndarray):
    """An array of the anchor's shape, with a table's state attached.

    Its first entry is the number of keys. An array that is computed from it has no state, so
    `Anchor.assign` refuses that array.
    """

    __module__ = "mxrec._anchor"  # the name in stored pickles; see mxrec/_moved.py

    state: dict[str, Any] | None = None
    shard: tuple[int, int]  # the number of the shard, and how many shards there are
    table_name: str
    erased: frozenset[int] = frozenset()  # as in the table; a pickle does not keep it

    @classmethod
    def of(
        cls, state: dict[str, Any], shard: tuple[int, int], table_name: str = "?"
    ) -> "TableWeights":
        weights = np.zeros(TICKET_SIZE, np.float32).view(cls)
        weights[0] = len(state.get("keys", ()))
        weights.state, weights.shard, weights.table_name = state, shard, table_name
        return weights

    def is_intact(self) -> bool:
        """Returns False if the array has lost its state, or has been changed in place."""
        if self.state is None:
            return False
        return np.array_equal(self, TableWeights.of(self.state, self.shard))

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **keywords: Any) -> Any:
        def plain(array: Any) -> Any:
            return np.asarray(array) if isinstance(array, TableWeights) else array

        for array in keywords.get("out", ()):
            if isinstance(array, TableWeights):
                array.state = None
        if "out" in keywords:
            keywords["out"] = tuple(map(plain, keywords["out"]))
        return getattr(ufunc, method)(*map(plain, inputs), **keywords)

    def __getitem__(self, place: Any) -> Any:
        # Masks and `...` stay allowed, because NumPy's own comparisons index by them.
        first = place[0] if isinstance(place, tuple) and place else place
        if self.state and (isinstance(first, slice) or np.asarray(first).dtype.kind in "iu"):
            refuse_index(self.table_name)
        return np.asarray(self)[place]

    def __repr__(self) -> str:
        return (
            f"<the weights of table '{self.table_name}'>" if self.state else repr(np.asarray(self))
        )

    __str__ = __repr__

    def __setitem__(self, place: Any, value: Any) -> None:
        self.state = None
        super().__setitem__(place, value)

    def __array_function__(self, function: Any, *rest: Any) -> Any:
        if function in (np.save, np.savez, np.savez_compressed, np.savetxt) and self.state:
            refuse_plain(f"A file of np.{function.__name__}", self.table_name)
        return super().__array_function__(function, *rest)

    def __reduce__(self) -> Any:
        if not self.is_intact():
            return np.asarray(self).__reduce__()
        return TableWeights.of, (self.state, self.shard, self.table_name)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return self.__reduce__()

    def copy(self, order: Any = "C") -> Any:
        copied = super().copy(order)
        vars(copied).update(vars(self))
        return copied

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, _memo: Any) -> Any:
        return self.copy()
