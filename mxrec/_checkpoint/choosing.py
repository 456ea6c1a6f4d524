"""Which checkpoint to read, in a directory that a trainer may be saving to and pruning."""

from collections.abc import Callable
from typing import TypeVar

from mxrec import errors
from mxrec._checkpoint import erasures, files, manifest
from mxrec._checkpoint.directory import Directory, State, locate
from mxrec._comm import together

T = TypeVar("T")

_MOST_TRIES = 8


def choose(path: str, step: int | None) -> tuple[Directory, str]:
    """The newest checkpoint, or the newest of that step."""
    store, only = locate(path)
    steps, unfinished, damage = [], [], None
    for name in [only] if only else store.names():
        state = store.state(name)
        if state is State.UNFINISHED:
            unfinished.append(name)
        elif state is State.FINISHED:
            if step is None:
                return store, name
            try:
                steps.append(manifest.read(store.folder(name)).step)
            except errors.DataLossError as error:
                damage = damage or error
                continue
            if steps[-1] == step:
                return store, name
    if damage is not None:
        raise damage
    if unfinished and not steps:
        missing = f"{store.folder(unfinished[0])}/{manifest.NAME}"
        raise files.damaged(missing, "is missing: that save never finished, and there is no other")
    others = f" of step {step}. It has the steps {sorted(steps)}" if steps else ""
    raise errors.NotFoundError(None, None, f"{path} holds no checkpoint{others}.")


def keeping_up(path: str, step: int | None, read: Callable[[], T]) -> T:
    """Runs `read` again if a file that it needed was replaced meanwhile, by a save or an erase."""
    (store, only), last_failure = locate(path), ""
    for _ in range(_MOST_TRIES - 1) if together.rank_and_size()[1] == 1 else ():
        wants_newest = only is None and step is None
        newest = wants_newest and next(store.finished(), None)
        try:
            return read()
        except (errors.DataLossError, errors.NotFoundError) as error:
            is_replaced = wants_newest and next(store.finished(), None) != newest
            if not (is_replaced or (error.message != last_failure and erasures.ids_in(store.path))):
                raise
            last_failure = error.message
    return read()
