"""Makes an earlier step the newest, by adding an empty delta that follows it."""

import collections
import contextlib

from msgspec.structs import replace

from mxrec import errors
from mxrec._base import progress
from mxrec._checkpoint import arrays, blocks, choosing, erasures, folder_lock, manifest
from mxrec._checkpoint.directory import DENSE, Checkpoint, Directory, shard_name
from mxrec._checkpoint.manifest import Manifest, Run


def rollback(store: Directory, step: int) -> str:
    _, name = choosing.choose(store.path, step)
    target = (chain := store.chain(name))[-1]
    last_pieces = _verify(chain)
    if name == next(store.finished(), None):
        return target.folder
    with folder_lock.locked(store.path) as is_alone:
        new, older = store.begin(number := manifest.new_id(), is_alone)
        try:
            _require_erased(store, target)
            saved = _write(store.folder(new), target, last_pieces)
            saved = replace(
                saved,
                id=number,
                parent=name,
                parent_id=saved.id,
                lineage=[*manifest.lineage_of(name, saved), Run(manifest.new_id(), 1)],
                erasures=saved.erased,
                **store.predecessors(older),
            )
            store.chain(name)  # A trainer may have pruned it before this took the directory.
            store.commit(new, saved)
        except BaseException:
            with contextlib.suppress(errors.OpError):
                store.delete(new)
            raise
    return store.folder(new)


def _verify(chain: list[Checkpoint]) -> dict[str, arrays.Piece]:
    """Reads every file. Returns the last piece of each of the newest shards, without its rows."""
    with progress.shown("Verifying", "bytes"):
        progress.expect(sum(f.bytes for each in chain for f in each.manifest.files()), "bytes")
        for checkpoint in chain[:-1]:
            for file in checkpoint.manifest.files():
                blocks.verify(checkpoint.folder, file)
        blocks.verify(chain[-1].folder, chain[-1].manifest.dense)
        return {
            shard.file.name: arrays.without_rows(collections.deque(chain[-1].pieces(shard), 1)[0])
            for table in chain[-1].manifest.tables
            for shard in table.shards
        }


def _require_erased(store: Directory, target: Checkpoint) -> None:
    if set(erasures.ids_in(store.path)) - set(target.manifest.erased):
        message = (
            f"{target.folder} may have keys that were erased since. Run the erase again to finish "
            "it. If the checkpoint is a link, replace the link with a copy first."
        )
        raise errors.FailedPreconditionError(None, None, message)


def _write(folder: str, target: Checkpoint, last_pieces: dict[str, arrays.Piece]) -> Manifest:
    """A last piece has the table's counters, and the gradients of an unfinished accumulation."""
    saved, tables = target.manifest, []
    for number, table in enumerate(saved.tables):
        shards = [
            replace(
                x, file=blocks.write(folder, shard_name(number, rank), [last_pieces[x.file.name]])
            )
            for rank, x in enumerate(table.shards)
        ]
        tables.append(replace(table, shards=shards))
    dense = blocks.write(folder, DENSE, blocks.read(target.folder, saved.dense))
    return replace(saved, tables=tables, dense=dense)
