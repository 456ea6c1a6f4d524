"""PyTorch's embedding_bag, and FBGEMM's table-batched operator."""

from importlib import metadata

import numpy as np
import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from fbgemm_gpu.split_embedding_configs import EmbOptimType

from benchmarks import workloads
from benchmarks.contenders import INITIAL_ACCUMULATOR, LEARNING_RATE, Case
from benchmarks.workloads import Workload


def use_threads(count: int) -> None:
    torch.set_num_threads(count)


def version() -> str:
    return f"torch {torch.__version__}, FBGEMM {metadata.version('fbgemm-gpu-cpu')}"


def bag(workload: Workload, mode: str = "sum", padding: bool = False) -> Case:
    matrix = torch.tensor(workload.values())
    padding_idx = workloads.PADDING_ROW if padding else None

    def call(ids: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.embedding_bag(ids, matrix, mode=mode, padding_idx=padding_idx)

    return Case(
        lambda batch: torch.tensor(workloads.padded(batch[0]) if padding else batch[0]), call
    )


def step(workload: Workload, optimizer: str = "adagrad") -> Case:
    spec = workload.rows, workload.dim, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
    tables = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [spec] * workload.tables,
        optimizer=EmbOptimType[f"EXACT_{optimizer.upper()}"],
        learning_rate=LEARNING_RATE,
    )
    values = torch.from_numpy(workload.values())
    for weights in tables.split_embedding_weights():
        weights.copy_(values)
    for (accumulators,) in tables.split_optimizer_states():
        accumulators.fill_(INITIAL_ACCUMULATOR)
    offsets = torch.arange(workload.tables * workload.bags + 1) * workload.width
    upstream = torch.tensor(workload.upstream())

    def call(ids: torch.Tensor) -> torch.Tensor:
        output = tables(ids, offsets)
        output.backward(upstream)
        return output.detach()

    def read(rows: np.ndarray) -> torch.Tensor:
        return tables.split_embedding_weights()[-1][rows].detach()

    return Case(lambda batch: torch.tensor(batch.ravel()), call, read)
