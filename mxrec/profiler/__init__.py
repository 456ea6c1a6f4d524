"""Records the exchanges between ranks, for `mxrec profile` to analyse."""

from mxrec.profiler._batch_counter import BatchCounter
from mxrec.profiler._recording import Recording, record

__all__ = ["BatchCounter", "Recording", "record"]
