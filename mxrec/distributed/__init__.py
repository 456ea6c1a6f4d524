"""Training on many ranks under `mpirun`."""

from mxrec._comm.ranks import (
    get_device_id,
    get_local_rank_id,
    get_local_rank_size,
    get_min_device_id,
    get_rank_id,
    get_rank_size,
    get_rank_to_device_dict,
)
from mxrec._comm.together import rank_and_size
from mxrec._keras.training.averaging import DistributedOptimizer, broadcast_weights
from mxrec.distributed._join import join

__all__ = [
    "DistributedOptimizer",
    "broadcast_weights",
    "get_device_id",
    "get_local_rank_id",
    "get_local_rank_size",
    "get_min_device_id",
    "get_rank_id",
    "get_rank_size",
    "get_rank_to_device_dict",
    "join",
    "rank_and_size",
]
