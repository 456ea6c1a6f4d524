"""Training on many ranks under `mpirun`."""

from mxrec.distributed._averaging import DistributedOptimizer, broadcast_weights
from mxrec.distributed._join import join
from mxrec.distributed._ranks import (
    get_device_id,
    get_local_rank_size,
    get_min_device_id,
    get_rank_id,
    get_rank_size,
    get_rank_to_device_dict,
)

__all__ = [
    "DistributedOptimizer",
    "broadcast_weights",
    "get_device_id",
    "get_local_rank_size",
    "get_min_device_id",
    "get_rank_id",
    "get_rank_size",
    "get_rank_to_device_dict",
    "join",
]
