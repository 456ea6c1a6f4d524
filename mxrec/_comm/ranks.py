"""Which rank this process is, and which device each rank has. None of it needs MPI."""

import json
import os
from typing import Annotated

import msgspec

from mxrec._comm import launchers
from mxrec._comm.launchers import variable

_MAX_TABLE_BYTES = 64 * 2**20


_Id = Annotated[int, msgspec.Meta(ge=0)] | Annotated[str, msgspec.Meta(pattern=r"\A[0-9]+\Z")]


class _Entry(msgspec.Struct):
    rank_id: _Id
    device_id: _Id


class _Server(msgspec.Struct):
    device: Annotated[list[_Entry], msgspec.Meta(min_length=1)]


class _RankTable(msgspec.Struct):
    server_list: tuple[_Server, ...] = ()
    rank_list: tuple[_Entry, ...] = ()


def get_rank_id() -> int:
    """This process's rank, from `OMPI_COMM_WORLD_RANK`, or MPICH's or Slurm's variable for it.

    Raises:
        RuntimeError: If the variable is unset.
        ValueError: If it is not a whole number.
    """
    return variable(launchers.current().rank, least=0)


def get_rank_size() -> int:
    """The ranks in all, from `OMPI_COMM_WORLD_SIZE` or its like. Raises as `get_rank_id` does."""
    return variable(launchers.current().size, least=1)


def get_local_rank_id() -> int:
    """This rank's place among those on its host. Raises as `get_rank_id` does."""
    return variable(launchers.current().local_rank, least=0)


def get_local_rank_size() -> int:
    """The number of ranks on this host. Raises as `get_rank_id` does."""
    return launchers.local_size()


def get_rank_to_device_dict() -> dict[int, int]:
    """The device id of each rank.

    `RANK_TABLE_FILE` may name a JSON file of up to 64 MiB, in one of two shapes:

        {"server_list": [{"device": [{"rank_id": "0", "device_id": "4"}]}]}
        {"rank_list": [{"rank_id": 0, "device_id": 4}]}

    Without one, ranks take this host's GPUs, or else 0 to the local size - 1, in turn from
    `CM_CHIEF_DEVICE`, and `CM_WORKER_SIZE` of them are kept. Eight devices, chief 6 and size 4
    give `{0: 6, 1: 7, 2: 0, 3: 1}`.

    Raises:
        ValueError: If the table or a variable is malformed.
        RuntimeError: If the local size is needed and unset.
    """
    path = os.environ.get("RANK_TABLE_FILE")
    if not path:
        return _host_devices()
    try:
        return _read_table(path)
    except OSError as error:
        raise ValueError(f"Rank table {path}: {error.strerror}") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ValueError(f"Rank table {path}: {error}") from None


def get_device_id() -> int:
    """This rank's device in the rank table, or else that of its local rank.

    If the launcher gives no local rank, that is the rank modulo the local size.

    Raises:
        RuntimeError: If neither has a device.
    """
    devices, rank = get_rank_to_device_dict(), get_rank_id()
    is_told = launchers.current().local_rank in os.environ
    if rank in devices and (os.environ.get("RANK_TABLE_FILE") or not is_told):
        return devices[rank]
    local_rank = get_local_rank_id() if is_told else rank % get_local_rank_size()
    if local_rank in devices:
        return devices[local_rank]
    raise RuntimeError(
        f"Rank {rank} has no device, nor has its local rank {local_rank}. "
        "Check RANK_TABLE_FILE or CM_WORKER_SIZE."
    )


def get_min_device_id() -> int:
    """The smallest device id in `get_rank_to_device_dict()`."""
    return min(get_rank_to_device_dict().values())


def _host_devices() -> dict[int, int]:
    import tensorflow as tf

    count = len(tf.config.list_physical_devices("GPU")) or get_local_rank_size()
    chief = variable("CM_CHIEF_DEVICE", least=0, default=0)
    workers = variable("CM_WORKER_SIZE", least=1, default=count)
    if chief >= count:
        raise ValueError(
            f"CM_CHIEF_DEVICE must be a device of this host, 0 to {count - 1}. Received: {chief}"
        )
    if workers > count:
        raise ValueError(
            f"CM_WORKER_SIZE must be at most this host's {count} devices. Received: {workers}"
        )
    return {rank: (chief + rank) % count for rank in range(workers)}


def _read_table(path: str) -> dict[int, int]:
    with open(path, "rb") as file:
        content = file.read(_MAX_TABLE_BYTES + 1)
    if len(content) > _MAX_TABLE_BYTES:
        raise ValueError(f"it is larger than {_MAX_TABLE_BYTES >> 20} MiB")
    try:
        fields = json.loads(content)
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    table = msgspec.convert(fields, _RankTable)
    entries = [entry for server in table.server_list for entry in server.device] or table.rank_list
    if not entries:
        raise ValueError("it has neither a server_list nor a rank_list with an entry")
    devices: dict[int, int] = {}
    for entry in entries:
        if int(entry.rank_id) in devices:
            raise ValueError(f"it repeats rank {entry.rank_id}")
        devices[int(entry.rank_id)] = int(entry.device_id)
    return devices
