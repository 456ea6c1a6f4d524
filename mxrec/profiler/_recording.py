"""`record`: connects a job's exchanges to a trace file."""

import contextlib
import os
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

from mxrec._comm.pairwise import Exchange
from mxrec._comm.world import World, current_world
from mxrec.profiler import _probe, _trace


class _Recorder:
    """Writes exchanges until told to stop. A trace that cannot grow never stops the training."""

    def __init__(self, directory: Path) -> None:
        self.iteration = 0
        directory.mkdir(parents=True, exist_ok=True)
        self._world = current_world()
        header = _describe(self._world)
        if header.rank == 0:
            for rank, path in _trace.find(directory).items():
                if rank >= len(header.transports):
                    path.unlink()
        self._path = _trace.path_of(directory, header.rank)
        self._writer: _trace.Writer | None = _trace.Writer(self._path, header)
        if self._world:
            self._world.channel.recorder = self

    def add(self, exchange: Exchange) -> None:
        try:
            if self._writer is None or self._writer.add(exchange):
                return
            end, cause = "limit", "it has reached the size limit"
        except OSError as error:
            end, cause = None, str(error.strerror)
        self.stop(end)
        warnings.warn(f"Recording to {self._path} stops: {cause}.", RuntimeWarning, stacklevel=1)

    def stop(self, end: str | None) -> None:
        writer, self._writer = self._writer, None
        if self._world:
            self._world.channel.recorder = None
        if writer:
            # The reader reports a trace that lacks its end.
            with contextlib.suppress(OSError):
                writer.close(end)


def _describe(world: World | None) -> _trace.Header:
    run = uuid.uuid4().hex
    if world is None:
        return _trace.Header(run, 0, ["LOCAL"], {})
    run = world.all_gather("profiler start", run)[0]
    hosts = _probe.find_hosts(world)
    transports = [_probe.transport(hosts, world.rank, peer) for peer in range(world.size)]
    return _trace.Header(run, world.rank, transports, _probe.measure(world, hosts))


class Recording:
    """What `record` yields."""

    def __init__(self, recorder: _Recorder) -> None:
        self._recorder = recorder

    def next_step(self) -> None:
        """Marks the start of an iteration. It is optional; exchanges begin in iteration 0."""
        self._recorder.iteration += 1


_active = False


@contextlib.contextmanager
def record(directory: str | os.PathLike[str]) -> Iterator[Recording]:
    """Writes this rank's transfers to `directory`, for `mxrec profile`. All ranks must enter it.

        with mxrec.profiler.record("trace") as recording:
            for batch in dataset:
                recording.next_step()
                train_step(batch)

    Entering runs a short probe of the links, and replaces any recording in `directory`. While it
    records, exchanges use one link at a time, so they take longer. A process that is the only
    rank has no exchanges, and writes a trace without any.

    Raises:
        OSError: If the trace cannot be created.
        RuntimeError: If this process is recording already.
    """
    global _active
    if _active:
        raise RuntimeError("mxrec.profiler.record() is active already, and cannot be nested.")
    recorder = _Recorder(Path(directory))
    _active = True
    try:
        yield Recording(recorder)
    finally:
        _active = False
        recorder.stop("done")
