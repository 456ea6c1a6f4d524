"""Counts the wraps of 16-bit task ids."""

from collections.abc import Iterable, Mapping

from mxrec._base import arguments

Id = int | str
_NO_ITERATION = -1


class BatchCounter:
    """Gives each task id a batch id, so that (stream, task, batch) names one transfer.

    The batch id counts the task id's wraps; it is no training batch. Ids are integers or digit
    strings, and anything else raises `ValueError`.

        >>> counter = BatchCounter()
        >>> [counter.calculate_batch(7, task) for task in (65534, 65535, 0, 1, 1, 0)]
        [0, 0, 1, 1, 2, 3]

    Args:
        anchors: `{(iteration, stream): (task, batch)}`, a known point of a stream whose start
            was not seen. Its first task gets that batch if it is at most that task, else one less.
        static_tasks: `{iteration: {(stream, task), ...}}`, the tasks of static-shape graphs. They
            are always in batch 0, and do not affect the others.
        parallel: Iterations overlap, so every task is in batch 0.
    """

    def __init__(
        self,
        anchors: Mapping[tuple[Id, Id], tuple[Id, Id]] | None = None,
        static_tasks: Mapping[Id, Iterable[tuple[Id, Id]]] | None = None,
        parallel: bool = False,
    ) -> None:
        self._anchors = {
            (_id("iteration", iteration), _id("stream", stream)): (
                _id("task", task),
                _id("batch", batch),
            )
            for (iteration, stream), (task, batch) in (anchors or {}).items()
        }
        self._static_tasks = {
            (_id("iteration", iteration), _id("stream", stream), _id("task", task))
            for iteration, tasks in (static_tasks or {}).items()
            for stream, task in tasks
        }
        self._parallel = arguments.boolean("parallel", parallel)
        self._latest: dict[tuple[int, int], tuple[int, int]] = {}

    def calculate_batch(self, stream_id: Id, task_id: Id, iter_id: Id = _NO_ITERATION) -> int:
        """The batch of a stream's next task. It rises when a task id is at most the one before."""
        task = _id("task_id", task_id)
        key = _id("iter_id", iter_id), _id("stream_id", stream_id)
        if self._parallel or (*key, task) in self._static_tasks:
            return 0
        if key in self._latest:
            previous, batch = self._latest[key]
            batch += task <= previous
        elif key in self._anchors:
            anchor, batch = self._anchors[key]
            batch -= task > anchor
        else:
            batch = 0
        self._latest[key] = task, batch
        return batch


def _id(name: str, value: object) -> int:
    if type(value) is int:
        return value
    is_digits = isinstance(value, str) and value.isascii() and value.isdigit()
    if is_digits or arguments.is_integer(value):
        return int(value)  # type: ignore[call-overload]
    raise ValueError(f"`{name}` must be an integer or a string of digits. Received: {value!r}")
