"""`read_changes`."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mxrec import errors
from mxrec._base import arguments
from mxrec._checkpoint import arrays, choosing, erasures, files, manifest
from mxrec._checkpoint.directory import Checkpoint, Directory

_NO_KEYS = np.zeros(0, np.int64)
# Amid a pass, a cursor joins with "+" all the checkpoints that the copy may have rows of. This
# stands for the empty start of a first pass.
_EMPTY = "empty"


@dataclasses.dataclass(frozen=True, eq=False)
class TableChanges:
    """One batch of `read_changes`.

    Attributes:
        table: The table's name. Tables that share one have their place after it, as in `ids:1`.
        step: The step that all batches together lead to.
        cursor: Where a copy is once it has taken this batch, for the next call's `since`. With any
            but the last batch's, that call gives all of this pass again.
        keys: int64 `[n]`, the keys that are new or whose rows may have changed.
        rows: float32 `[n, dim]`, their rows.
        strings: With `keep_strings`, each key's string id as bytes, or None if it was given as
            an integer. For other tables, None.
        removed: int64, keys that have no row. Some may never have had one.
    """

    table: str
    step: int
    cursor: str
    keys: np.ndarray
    rows: np.ndarray
    strings: np.ndarray | None
    removed: np.ndarray


def read_changes(
    directory: str | os.PathLike[str],
    *,
    since: int | str | None = None,
    step: int | None = None,
    tables: Sequence[str] | None = None,
    batch_size: int = 65_536,
) -> Iterator[TableChanges]:
    """Reads from checkpoints what a copy of their tables must change, with no model.

    Each key comes at most once, so batches may be applied in any order. Each table gives at least
    one batch. Beside a batch, it holds the keys that it has given in memory.

    Args:
        directory: The one given to `save_checkpoint`, or the folder of one checkpoint in it.
        since: Where the copy is: an earlier batch's `cursor`, or a step. None gives every row.
            A step is refused if it may have been saved more than once, and one copy is pruned.
        step: The step to bring it to. Defaults to the newest checkpoint.
        tables: The names of the only tables to read.
        batch_size: The most keys in a batch, changed or removed.

    Raises:
        errors.NotFoundError: If the directory has no checkpoint of `since` or of `step`.
        errors.DataLossError: At a file that is damaged, or that a save or an erase has
            replaced meanwhile. In the second case, call again with the last cursor.
    """
    if not isinstance(since, str):
        since = arguments.optional_integer("since", since, low=0)
    step = arguments.optional_integer("step", step, low=0)
    batch_size = arguments.integer("batch_size", batch_size, low=1)
    path = files.path_of(directory)
    chain, left, start = choosing.keeping_up(path, step, lambda: _plan(path, since, step))
    newest = chain.newest.manifest
    names = arguments.told_apart([table.name for table in newest.tables])
    wanted = arguments.table_names(tables, names, "The checkpoint")

    def batches() -> Iterator[TableChanges]:
        for number, name in enumerate(names):
            if name in wanted:
                parts = _changes(chain, left, number)
                if since is None:
                    parts = ((piece, fresh, _NO_KEYS) for piece, fresh, _ in parts)
                yield from _batched(name, newest, newest.tables[number].dim, parts, batch_size)

    return _with_cursors(batches(), start)


def _with_cursors(batches: Iterator[TableChanges], start: str) -> Iterator[TableChanges]:
    """All but the last batch get the cursor `start`."""
    batch = next(batches, None)
    while batch is not None:
        following = next(batches, None)
        yield batch if following is None else dataclasses.replace(batch, cursor=start)
        batch = following


@dataclasses.dataclass(frozen=True)
class _Chain:
    newest: Checkpoint
    unread: list[Checkpoint]  # newest first
    # The erasures that came after the copy's checkpoint was saved.
    erased: Sequence[erasures.Erasure] = ()


def _plan(path: str, since: int | str | None, step: int | None) -> tuple[_Chain, list[_Chain], str]:
    """The checkpoints that the copy lacks, those of other chains that it may have rows of, and
    the cursor of a copy that has taken only some of the changes."""
    store, name = choosing.choose(path, step)
    newest = Checkpoint.at(store.folder(name))
    if since is None:
        start = f"{_EMPTY}+{_cursor(newest.manifest)}"
        return _Chain(newest, list(store.ancestry(newest))), [], start
    places: list[Any] = since.split("+") if isinstance(since, str) else [since]
    is_partly = _EMPTY in places and len(places) > 1
    # A step can be saved more than once, as after a rollback, and a pass towards any later
    # checkpoint may have failed midway. The changes then suit each of them.
    found = _from_on(store, places[is_partly:], name)
    starts = {each.id: name for name, each in found.items()}
    ends = found[min(found)], found[max(found)], newest.manifest
    start = "+".join(dict.fromkeys([*places[:is_partly], *map(_cursor, ends)]))
    known = set.intersection(*(set(each.erasures) for each in found.values()))
    erased = erasures.read_all(store.path, known)
    unread: list[Checkpoint] = []
    for checkpoint in store.ancestry(newest):
        if starts.pop(checkpoint.manifest.id, None) and not starts and not is_partly:
            return _Chain(newest, unread, erased), [], start
        unread.append(checkpoint)
    # A chain names every key that any of its checkpoints has had.
    for name in list(starts.values()):
        starts.pop(found[name].parent_id or 0, None)
    left = [store.chain(name)[::-1] for name in starts.values()]
    for chain in left:
        if (theirs := _shapes(chain[0].manifest)) != (ours := _shapes(newest.manifest)):
            raise ValueError(
                f"{chain[0].folder} has the tables {theirs}, but {newest.folder} has {ours}. Read "
                "every row with since=None, into an empty copy."
            )
    return _Chain(newest, unread, erased), [_Chain(chain[0], chain) for chain in left], start


def _cursor(described: manifest.Manifest) -> str:
    return f"{described.step}-{described.id:x}"


def _from_on(
    store: Directory, places: list[int | str], target: str
) -> dict[str, manifest.Manifest]:
    """By name and oldest first: those of these steps or cursors, and all from there to `target`."""
    saved = {}
    for name in reversed(list(store.finished())):
        # One that is needed leaves a gap, which is reported.
        with contextlib.suppress(errors.DataLossError, errors.NotFoundError):
            saved[name] = manifest.read(store.folder(name))
    names = list(saved)
    named = [(each.step, _cursor(each)) for each in saved.values()]
    ends = [i for i, both in enumerate(named) if any(place in both for place in places)]
    gone = [place for place in places if not any(place in both for both in named)]
    last = max([*ends, names.index(target) if target in saved else len(names)])
    found = {} if gone else {name: saved[name] for name in names[ends[0] : last + 1]}
    since = (gone or places)[0]
    wanted = f"with the cursor {since!r}" if isinstance(since, str) else f"of step {since}"
    first, pairs = next(iter(found.values()), None), itertools.pairwise(found.values())
    if first is None:
        problem = f"has no checkpoint {wanted}"
    elif (
        not isinstance(since, str)
        and first.highest_step is not None
        and first.highest_step >= since
    ):
        problem = f"may have had an earlier checkpoint {wanted}, which only a cursor could tell"
    elif any(later.previous_id not in (None, earlier.id) for earlier, later in pairs):
        problem = f"has lost a checkpoint that came after the one {wanted}"
    else:
        return found
    message = (
        f"{store.path} {problem}, so the keys removed since then are not known. It has the steps "
        f"{sorted({each.step for each in saved.values()})}. Read every row with since=None, into "
        "an empty copy, and save with a larger max_to_keep."
    )
    raise errors.NotFoundError(None, None, message)


def _shapes(described: manifest.Manifest) -> list[tuple[str, int]]:
    return [(table.name, table.dim) for table in described.tables]


class _KeySet:
    """Keys that are added count only after `settle`."""

    def __init__(self) -> None:
        self._sorted = _NO_KEYS
        self._added: list[np.ndarray] = []

    def add(self, keys: np.ndarray) -> None:
        self._added.append(keys)

    def settle(self) -> None:
        self._sorted, self._added = np.concatenate([self._sorted, *self._added]), []
        self._sorted.sort()

    def lacks(self, keys: np.ndarray) -> np.ndarray:
        return ~arrays.is_among(keys, self._sorted)


# A piece, which of its rows are given, and the keys that are removed.
_Part = tuple[dict[str, Any], np.ndarray, np.ndarray]


def _last_words(chain: _Chain, number: int, seen: _KeySet, remember_all: bool) -> Iterator[_Part]:
    """What the newest checkpoint that names a key says of it, for keys that are not `seen`."""
    for checkpoint in chain.unread:
        seen.settle()
        is_delta = checkpoint.manifest.parent is not None
        for shard in checkpoint.manifest.tables[number].shards:
            for piece in checkpoint.pieces(shard):
                fresh = seen.lacks(piece["keys"])
                removed = arrays.keys_without_row(piece) if is_delta else _NO_KEYS
                removed = removed[seen.lacks(removed)]
                if remember_all or checkpoint is not chain.unread[-1]:
                    seen.add(np.concatenate([piece["keys"][fresh], removed]))
                yield piece, fresh, removed


def _changes(chain: _Chain, left: list[_Chain], number: int) -> Iterator[_Part]:
    seen = _KeySet()
    yield from _last_words(chain, number, seen, remember_all=bool(left or chain.erased))
    # A whole chain has now been given, so whatever else the copy may have is gone.
    for other in left:
        for piece, fresh, removed in _last_words(other, number, seen, remember_all=True):
            yield piece, np.zeros_like(fresh), np.concatenate([piece["keys"][fresh], removed])
    # An erased key that has been trained again since is among those that were given.
    for erasure in chain.erased:
        if number in erasure.places_in(chain.newest.manifest.tables):
            seen.settle()
            seen.add(removed := (keys := erasure.sorted_keys())[seen.lacks(keys)])
            yield {}, np.zeros(0, bool), removed


def _batched(
    name: str, newest: manifest.Manifest, dim: int, parts: Iterator[_Part], size: int
) -> Iterator[TableChanges]:
    no_rows = np.zeros((0, dim), np.float32)
    nothing = TableChanges(name, newest.step, _cursor(newest), _NO_KEYS, no_rows, None, _NO_KEYS)
    gave_any = False
    for piece, fresh, removed in parts:
        places, strings = np.flatnonzero(fresh), arrays.strings_of(piece)
        if strings is not None:
            nothing = dataclasses.replace(nothing, strings=np.zeros(0, object))
        for start in range(0, len(removed), size):
            yield dataclasses.replace(nothing, removed=removed[start : start + size])
        for start in range(0, len(places), size):
            at = places[start : start + size]
            keys, rows = piece["keys"][at], arrays.values_of(piece)[at].astype(np.float32)
            batch = dataclasses.replace(nothing, keys=keys, rows=rows)
            if strings is not None:
                ids = np.array(list(map(strings.get, keys.tolist())), object)
                batch = dataclasses.replace(batch, strings=ids)
            yield batch
        gave_any |= bool(len(removed) or len(places))
    if not gave_any:
        yield nothing
