"""Calls the kernels on PyTorch's tensors, on its stream and with its allocator."""

import ctypes
import dataclasses
from pathlib import Path

import torch

# In the order that cc/core/cuda/c_api.cc numbers them.
MODES = ("sum", "mean", "sqrtn", "max")
MATRIX_TYPES = (torch.float32, torch.float16, torch.bfloat16)

_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)
_AllocateSlices = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)
_NUMBERS = "matrix_type index_bytes mode row_count dim ids bags padding by_frequency"
_ARRAYS = (
    "matrix indices offsets weights upstream out rows winners gathered weights_gradient "
    "bag_of_id bag_sizes winning_rows"
)


class _Call(ctypes.Structure):
    _fields_ = (
        ("stream", ctypes.c_void_p),
        ("allocate", _Allocate),
        *((name, ctypes.c_int64) for name in _NUMBERS.split()),
        *((name, ctypes.c_void_p) for name in _ARRAYS.split()),
        ("allocate_slices", _AllocateSlices),
        ("slice_rows", ctypes.c_void_p),
        ("slice_values", ctypes.c_void_p),
    )


class KernelError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Case:
    """The input of one bag reduction."""

    matrix: torch.Tensor
    indices: torch.Tensor  # 2-D without offsets
    offsets: torch.Tensor | None = None  # int64, in host memory
    mode: str = "sum"
    weights: torch.Tensor | None = None
    padding: int | None = None
    by_frequency: bool = False

    @property
    def bags(self) -> int:
        return len(self.indices if self.offsets is None else self.offsets)

    @property
    def dim(self) -> int:
        return self.matrix.shape[1]

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=self.matrix.device)


Tensors = dict[str, torch.Tensor]


class Kernels:
    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))

    def pool(self, case: Case, for_gradient: bool = True) -> Tensors:
        """`out`, and what the other methods take as `pooled`."""
        pooled = {"out": case.empty(case.bags, case.dim)}
        if for_gradient:
            pooled["rows"] = case.empty(case.indices.numel(), dtype=torch.int32)
            if case.mode == "max":
                pooled["winners"] = case.empty(case.bags, case.dim, dtype=torch.int32)
            if case.weights is not None:
                pooled["gathered"] = case.empty(case.indices.numel(), case.dim)
        self._run("mxrec_pool", _Call(), case, pooled)
        return pooled

    def matrix_gradient(self, case: Case, pooled: Tensors, upstream: torch.Tensor) -> Tensors:
        """`slice_rows` and `slice_values`."""
        call = _Call()
        slices: Tensors = {}

        def allocate(count: int) -> int:
            try:
                slices["slice_rows"] = case.empty(count, dtype=torch.int64)
                slices["slice_values"] = case.empty(count, case.dim)
            except RuntimeError:
                return 0
            _point_at(call, slices)
            return 1

        call.allocate_slices = _AllocateSlices(allocate)
        self._run("mxrec_matrix_gradient", call, case, pooled | {"upstream": upstream})
        # The callback and `call` refer to each other, and would hold the tensors until collected.
        return {name: slices.pop(name) for name in list(slices)}

    def weights_gradient(self, case: Case, pooled: Tensors, upstream: torch.Tensor) -> torch.Tensor:
        gradient = case.empty(*case.indices.shape)
        arrays = pooled | {"upstream": upstream, "weights_gradient": gradient}
        self._run("mxrec_weights_gradient", _Call(), case, arrays)
        return gradient

    def describe(self, case: Case, pooled: Tensors) -> Tensors:
        described = {
            "bag_of_id": case.empty(case.indices.numel(), dtype=torch.int64),
            "bag_sizes": case.empty(case.bags, dtype=torch.int64),
        }
        if case.mode == "max":
            described["winning_rows"] = case.empty(case.bags, case.dim, dtype=torch.int64)
        self._run("mxrec_describe", _Call(), case, pooled | described)
        return described

    def _run(self, name: str, call: _Call, case: Case, arrays: Tensors) -> None:
        scratch: list[torch.Tensor] = []

        def allocate(size: int) -> int | None:
            try:
                scratch.append(case.empty(size, dtype=torch.uint8))
            except RuntimeError:
                return None
            return scratch[-1].data_ptr()

        call.stream = torch.cuda.current_stream().cuda_stream if case.matrix.is_cuda else None
        call.allocate = _Allocate(allocate)
        call.matrix_type = MATRIX_TYPES.index(case.matrix.dtype)
        call.index_bytes = case.indices.element_size()
        call.mode = MODES.index(case.mode)
        call.row_count, call.dim = case.matrix.shape
        call.ids, call.bags = case.indices.numel(), case.bags
        call.padding = -1 if case.padding is None else case.padding
        call.by_frequency = case.by_frequency
        inputs = {key: value for key, value in vars(case).items() if torch.is_tensor(value)}
        _point_at(call, inputs | arrays)

        function = self._library[name]
        function.restype = ctypes.c_char_p
        error = function(ctypes.byref(call))
        scratch.clear()
        if error is not None:
            raise KernelError(error.decode())


def _point_at(call: _Call, tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        setattr(call, name, tensor.data_ptr())
