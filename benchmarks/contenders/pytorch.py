"""PyTorch's embedding_bag, FBGEMM's table-batched operator, and TorchRec's hashed tables."""

import dataclasses
import statistics
import time
from importlib import metadata
from typing import Any

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.nn import functional
from torchrec import JaggedTensor
from torchrec.modules.mc_modules import LFU_EvictionPolicy, MCHManagedCollisionModule

from benchmarks import workloads
from benchmarks.contenders import INITIAL_ACCUMULATOR, LEARNING_RATE, Case
from benchmarks.workloads import C, Workload


def use_threads(count: int) -> None:
    torch.set_num_threads(count)


def version() -> str:
    fbgemm, torchrec = map(metadata.version, ("fbgemm-gpu-cpu", "torchrec"))
    return f"torch {torch.__version__}, FBGEMM {fbgemm}, TorchRec {torchrec}"


def bag(workload: Workload, mode: str = "sum", padding: bool = False) -> Case:
    matrix = torch.tensor(workload.values())
    padding_idx = workloads.PADDING_ROW if padding else None

    def call(ids: torch.Tensor) -> torch.Tensor:
        return functional.embedding_bag(ids, matrix, mode=mode, padding_idx=padding_idx)

    return Case(
        lambda batch: torch.tensor(workloads.padded(batch[0]) if padding else batch[0]), call
    )


def gathered_max(workload: Workload) -> Case:
    matrix = torch.tensor(workload.values())
    return Case(
        lambda batch: torch.tensor(batch[0]), lambda ids: functional.embedding(ids, matrix).amax(1)
    )


def masked_sum(workload: Workload) -> Case:
    """Padding gets a weight of zero, since `padding_idx` leaves the tuned kernel."""
    matrix = torch.tensor(workload.values())

    def call(ids: torch.Tensor) -> torch.Tensor:
        weights = (ids != workloads.PADDING_ROW).float()
        return functional.embedding_bag(ids, matrix, mode="sum", per_sample_weights=weights)

    return Case(lambda batch: torch.tensor(workloads.padded(batch[0])), call)


def _fbgemm_tables(sizes: list[int], dim: int, optimizer: str) -> Any:
    """They check no id, which is their fastest setting."""
    tables = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for rows in sizes],
        optimizer=EmbOptimType[f"EXACT_{optimizer.upper()}"],
        learning_rate=LEARNING_RATE,
        bounds_check_mode=tbe.BoundsCheckMode.NONE,
    )
    for (accumulators,) in tables.split_optimizer_states():
        accumulators.fill_(INITIAL_ACCUMULATOR)
    return tables


def step(workload: Workload, optimizer: str = "adagrad") -> Case:
    tables = _fbgemm_tables([workload.rows] * workload.tables, workload.dim, optimizer)
    for rows, values in workload.value_chunks():
        for weights in tables.split_embedding_weights():
            weights[rows] = torch.from_numpy(values)
    offsets = (torch.arange(workload.tables * workload.bags + 1) * workload.width).int()
    upstream = torch.tensor(workload.upstream())

    def call(ids: torch.Tensor) -> torch.Tensor:
        output = tables(ids, offsets)
        output.backward(upstream)
        return output.detach()

    def read(rows: np.ndarray) -> torch.Tensor:
        return tables.split_embedding_weights()[-1][rows].detach()

    return Case(lambda batch: torch.tensor(batch.ravel()).int(), call, read)


def _filled_remapper(keys: np.ndarray, room: int, interval: int) -> Any:
    """Its last row is shared by all keys that have none of their own."""
    size, cpu = len(keys) + room + 1, torch.device("cpu")
    remapper = MCHManagedCollisionModule(size, cpu, LFU_EvictionPolicy(), interval)
    state = remapper.state_dict()
    state["_mch_sorted_raw_ids"][: len(keys)] = torch.from_numpy(np.sort(keys))
    state["_mch_counts"][: len(keys)] = 1
    return remapper


def traffic(shrink: int, optimizer: str, interval: int) -> float:
    """TorchRec's managed-collision modules, in front of the FBGEMM tables that it shards into.

    New keys get rows every `interval` steps, and share one until then. Nothing is evicted.
    """
    workload = dataclasses.replace(C, largest=C.largest // shrink)
    batches = workload.batches(workloads.TRAFFIC_STEPS)[0]
    remappers = [
        _filled_remapper(table.keys, len(np.setdiff1d(stream, table.keys)), interval)
        for table, stream in zip(workload.tables, zip(*batches, strict=True), strict=True)
    ]
    tables = _fbgemm_tables([each.output_size() for each in remappers], C.dim, optimizer)
    lengths = [torch.full((C.bags,), table.width) for table in workload.tables]
    offsets = functional.pad(torch.cat(lengths).cumsum(0), (1, 0))
    upstream, times = torch.tensor(workload.upstream()), []
    for batch in batches:
        features = [
            {"ids": JaggedTensor(torch.from_numpy(ids.ravel()), lengths=own)}
            for ids, own in zip(batch, lengths, strict=True)
        ]
        start = time.perf_counter()
        rows = [each(ids)["ids"].values() for each, ids in zip(remappers, features, strict=True)]
        tables(torch.cat(rows), offsets).backward(upstream)
        for each in remappers:
            each.evict()
        times.append(1e3 * (time.perf_counter() - start))
    if workloads.TRAFFIC_STEPS % interval == 0:
        assert not any(int(each.open_slots()) for each in remappers), "some keys have no row"
    return statistics.mean(times[workloads.TRAFFIC_STEPS // 6 :])
