"""Keras callbacks that look after a model's tables during `fit`."""

import contextlib
import os
import signal
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

import keras

from mxrec import profiler
from mxrec._base import arguments
from mxrec._checkpoint import files
from mxrec._comm import together
from mxrec._keras import wrappers
from mxrec._keras.anchor import dense_variables, tables_of
from mxrec._keras.saving import background
from mxrec._keras.saving.between_steps import fingerprint
from mxrec._keras.saving.dense import optimizer_of
from mxrec._keras.saving.save import begin_save, check_max_to_keep, save_checkpoint
from mxrec._keras.training.distributed_callback import Distributed
from mxrec._keras.training.step_guard import signals_deferred
from mxrec._keras.training.table_stats import TableStats
from mxrec._table.table import Table
from mxrec._tf import keras_internals

__all__ = ["Checkpoint", "Distributed", "Evict", "Profile", "TableStats"]


class _Periodic(keras.callbacks.Callback):
    """Acts after `every_steps` batches or `every_seconds`, or else after each epoch."""

    def __init__(self, every_steps: int | None, every_seconds: float | None) -> None:
        super().__init__()
        self._every_steps = arguments.optional_integer("every_steps", every_steps, low=1)
        if every_seconds is not None:
            every_seconds = arguments.positive_number("every_seconds", every_seconds)
        self._every_seconds = every_seconds
        self._restart()
        self._batches_seen = 0

    def _act(self) -> bool:
        """Returns False to be tried again after the next batch."""
        raise NotImplementedError

    def _restart(self) -> None:
        self._steps, self._since, self._due = 0, time.monotonic(), False

    def _act_if_due(self) -> None:
        if self._due and self._act():
            self._restart()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._batches_seen = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # With steps_per_execution, one call stands for several batches.
        self._steps += batch + 1 - self._batches_seen
        self._batches_seen = batch + 1
        self._due |= self._every_steps is not None and self._steps >= self._every_steps
        if self._every_seconds is not None:
            elapsed = time.monotonic() - self._since
            self._due |= together.all_gather("timing a callback", elapsed)[0] >= self._every_seconds
        self._act_if_due()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._due |= self._every_steps is None and self._every_seconds is None
        self._act_if_due()


class Evict(_Periodic):
    """Calls `evict()` on the model's tables: at either interval, or else after each epoch."""

    def __init__(self, every_steps: int | None = None, every_seconds: float | None = None) -> None:
        super().__init__(every_steps, every_seconds)

    def _act(self) -> bool:
        tables = tables_of(self.model)
        if all(table.config.admission.eviction_threshold is None for table in tables):
            raise ValueError(
                f"No table of model '{self.model.name}' has an `eviction_threshold`, so Evict can "
                "remove nothing. Give one, or leave the callback out."
            )
        for table in tables:
            Table(table).evict()
        return True


class Checkpoint(_Periodic):
    """Saves as `mxrec.save_checkpoint` does: at either interval, or else after each epoch.

    Each checkpoint holds exactly one step, and is written while training goes on. If that fails,
    `fit` raises the error after the next batch. `every_seconds` counts from the end of a save.

    When `fit` returns, the newest checkpoint is the model that it leaves. On SIGTERM it finishes
    the step and saves, on all ranks, and then the signal takes its usual course.

    `directory`, `delta` and `max_to_keep` are those of `save_checkpoint`. Under mpirun, a save
    waits for the end of a gradient accumulation, and the last one drops any that is unfinished.
    """

    # An instance that release 0.2 pickled lacks these.
    _saved: list[int] | None = None  # the model's fingerprint at the last save
    _is_fitting = _is_writing = _was_signalled = False
    _next_handler: Any = None

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        delta: bool = False,
        max_to_keep: int | None = 3,
    ) -> None:
        super().__init__(every_steps, every_seconds)
        self._directory = files.path_of(directory)
        self._delta = arguments.boolean("delta", delta)
        self._max_to_keep = check_max_to_keep(max_to_keep)

    def _fingerprint(self) -> list[int]:
        slots = getattr(optimizer_of(self.model), "variables", [])
        dense = [*dense_variables(self.model.variables), *slots]
        return fingerprint(tables_of(self.model), dense)

    def _act(self) -> bool:
        if together.rank_and_size()[1] > 1 and keras_internals.is_accumulating(
            self.model.optimizer
        ):
            return False
        saved, self._saved = self._fingerprint(), None
        if self._is_fitting:
            background.finish()
            options = self._directory, self._delta, self._max_to_keep
            with signals_deferred():  # Training would wait for a snapshot that nobody writes.
                background.start(begin_save(self.model, *options, in_background=True))
                self._is_writing = True
        else:  # Nothing would wait for the save if the caller's loop raised.
            save_checkpoint(
                self.model, self._directory, delta=self._delta, max_to_keep=self._max_to_keep
            )
        self._saved = saved
        return True

    def _save_now(self) -> bool:
        """Returns whether the model, as it is, is in a whole checkpoint."""
        background.finish()
        if not (self._is_saved() or self._act()):
            return False
        background.finish()
        return True

    def _is_saved(self) -> bool:
        return all(together.all_gather("timing a callback", self._saved == self._fingerprint()))

    def on_train_begin(self, logs: Any = None) -> None:
        self._saved = None
        if (ending := wrappers.after_fit.get()) is not None:
            ending.enter_context(self._until_fit_ends())

    @contextlib.contextmanager
    def _until_fit_ends(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        catches = is_main and signal.getsignal(signal.SIGTERM) != signal.SIG_IGN
        if catches:
            self._catch_sigterm()
        self._is_fitting = True
        try:
            yield
            # A later callback, such as EarlyStopping, may have changed the model.
            self.on_train_end()
        except BaseException:
            background.leave()
            raise
        finally:
            self._is_fitting = self._is_writing = False
            if catches:
                self._pass_sigterm_on()

    def _catch_sigterm(self) -> None:
        process = os.getpid()

        def note(*_: Any) -> None:
            self._was_signalled = True
            if os.getpid() != process:  # A forked child does not train.
                self._pass_sigterm_on()

        self._next_handler = signal.signal(signal.SIGTERM, note) or signal.SIG_DFL

    def _pass_sigterm_on(self) -> None:
        signal.signal(signal.SIGTERM, self._next_handler)
        if self._was_signalled:
            self._was_signalled = False
            signal.raise_signal(signal.SIGTERM)

    def _heed_sigterm(self) -> None:
        if not (
            self._is_fitting and any(together.all_gather("timing a callback", self._was_signalled))
        ):
            return
        if self._save_now() and self._was_signalled:
            self._was_signalled = False
            if not callable(self._next_handler):
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)
            else:
                self._next_handler(signal.SIGTERM, None)

    def _follow_save(self) -> None:
        if self._is_writing:
            self._is_writing, self._since = not background.advance(), time.monotonic()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._follow_save()
        super().on_train_batch_end(batch, logs)
        self._heed_sigterm()

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._follow_save()
        self._heed_sigterm()

    def on_train_end(self, logs: Any = None) -> None:
        if not self._save_now():
            warnings.warn("The last checkpoint drops an unfinished accumulation.", stacklevel=2)
            keras_internals.drop_accumulation(self.model.optimizer)
            self._act()
            background.finish()
        self._restart()


class Profile(keras.callbacks.Callback):
    """Records the exchanges of a `fit` into `directory`, for `mxrec profile`."""

    # A fit that raises never ends its callbacks, and an interactive session keeps them alive.
    _started: ClassVar["weakref.WeakSet[Profile]"] = weakref.WeakSet()

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__()
        self._directory = directory
        self._open = contextlib.ExitStack()

    def on_train_begin(self, logs: Any = None) -> None:
        for earlier in self._started:
            earlier.on_train_end()
        self._started.add(self)
        self._recording = self._open.enter_context(profiler.record(self._directory))

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._recording.next_step()

    def on_train_end(self, logs: Any = None) -> None:
        self._open.close()
