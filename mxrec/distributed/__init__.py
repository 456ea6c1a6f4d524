"""Training on many ranks under `mpirun`."""

from mxrec.distributed._ranks import (
    get_device_id,
    get_local_rank_size,
    get_min_device_id,
    get_rank_id,
    get_rank_size,
    get_rank_to_device_dict,
)

__all__ = [
    "get_device_id",
    "get_local_rank_size",
    "get_min_device_id",
    "get_rank_id",
    "get_rank_size",
    "get_rank_to_device_dict",
]
