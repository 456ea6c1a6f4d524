"""The arguments of `SparseEmbedding` that describe its table, checked and normalised."""

import dataclasses
import os
import random
from typing import Any

import numpy as np

from mxrec._base import arguments, runtime
from mxrec._comm.launchers import rank_count
from mxrec._config import initializer_spec, optimizer_spec, regularizer_spec, validation
from mxrec._config.thresholds import Thresholds

MAX_DIM = 8192
# Each type of row, with its largest value.
ROW_DTYPES = {"float32": 3.4028234e38, "bfloat16": 3.3895313e38, "float16": 65504.0}
# What a step makes of the ranks' gradients, in RecSDK's words.
MEAN_OF_RANKS, SUM_OF_RANKS = "sum_gradients_and_div_by_ranksize", "sum_gradients"
# LFU halves its counts once a table has been trained on this many ids for each row of its bound.
_IDS_TO_HALVE = 10


@dataclasses.dataclass(frozen=True)
class TableConfig:
    name: str
    dim: int
    row_dtype: str
    optimizer: optimizer_spec.OptimizerSpec
    initializer: initializer_spec.InitializerSpec
    regularizer: regularizer_spec.Spec
    constraint: regularizer_spec.Spec
    decay_absent_rows: bool
    seed: int
    seed_was_drawn: bool
    default_value: float | list[float]
    padding_idx: int | None
    padding_keys: list[int]
    padding_keys_len: int | None
    mask_zero: bool
    keep_strings: bool
    device_vocabulary_size: int | None
    host_vocabulary_size: int
    ssd_vocabulary_size: int
    ssd_data_path: list[str]
    when_full: str
    thresholds: Thresholds
    send_count: Any  # checked on lookup, and only in static mode
    all2all_gradients_op: str
    is_dp: bool
    is_grad: bool
    is_save: bool
    settings: runtime.Settings  # as they were at creation

    @classmethod
    def parse(
        cls,
        name: str,
        dim: Any,
        *,
        row_dtype: Any,
        optimizer: Any,
        embeddings_initializer: Any,
        embeddings_regularizer: Any,
        embeddings_constraint: Any,
        decay_absent_rows: Any,
        seed: Any,
        default_value: Any,
        padding_idx: Any,
        padding_keys: Any,
        padding_keys_mask: Any,
        padding_keys_len: Any,
        mask_zero: Any,
        keep_strings: Any,
        device_vocabulary_size: Any,
        host_vocabulary_size: Any,
        ssd_vocabulary_size: Any,
        ssd_data_path: Any,
        when_full: Any,
        thresholds: Thresholds,
        send_count: Any,
        all2all_gradients_op: Any,
        is_dp: Any,
        is_grad: Any,
        is_save: Any,
    ) -> "TableConfig":
        host_size = arguments.integer("host_vocabulary_size", host_vocabulary_size, low=0)
        dim = dim_of(dim, is_hbm=host_size == 0)
        padding_keys = validation.check_and_format_emb_padding_keys(
            padding_keys, padding_keys_mask, padding_keys_len
        )
        ssd_size = arguments.integer("ssd_vocabulary_size", ssd_vocabulary_size, low=0)
        initializer = initializer_spec.parse(embeddings_initializer)
        seed = initializer.seed if seed is None else seed
        config = cls(
            name=name,
            dim=dim,
            row_dtype=_row_dtype(row_dtype, initializer),
            optimizer=optimizer_spec.parse(optimizer),
            initializer=initializer,
            regularizer=regularizer_spec.parse_regularizer(embeddings_regularizer),
            constraint=regularizer_spec.parse_constraint(embeddings_constraint),
            decay_absent_rows=arguments.boolean("decay_absent_rows", decay_absent_rows),
            seed=_seed(seed),
            seed_was_drawn=seed is None,
            default_value=_default_value(default_value, dim),
            padding_idx=arguments.optional_integer("padding_idx", padding_idx),
            padding_keys=padding_keys,
            padding_keys_len=_plain(padding_keys_len),
            mask_zero=arguments.boolean("mask_zero", mask_zero),
            keep_strings=arguments.boolean("keep_strings", keep_strings),
            device_vocabulary_size=arguments.optional_integer(
                "device_vocabulary_size", device_vocabulary_size, low=1
            ),
            host_vocabulary_size=host_size,
            ssd_vocabulary_size=ssd_size,
            ssd_data_path=_ssd_folders(ssd_data_path, ssd_size, host_size),
            when_full=arguments.choice("when_full", when_full, ("error", "lru", "lfu")),
            thresholds=thresholds,
            send_count=_plain(send_count),
            all2all_gradients_op=arguments.choice(
                "all2all_gradients_op", all2all_gradients_op, (MEAN_OF_RANKS, SUM_OF_RANKS)
            ),
            is_dp=arguments.boolean("is_dp", is_dp),
            is_grad=arguments.boolean("is_grad", is_grad),
            is_save=arguments.boolean("is_save", is_save),
            settings=runtime.current.settings,
        )
        if config.mask_zero and config.keep_strings:
            raise ValueError(
                "mask_zero=True is for integer ids, and keep_strings=True for strings. To mask a "
                'string, give it as `padding_idx`, such as padding_idx="".'
            )
        if config.evicts and not config.capacity[0]:
            raise ValueError(
                f"Table '{name}' has when_full={when_full!r}, but grows and is never full. Bound "
                "it with `host_vocabulary_size`, or with `device_vocabulary_size` and without "
                "mxrec.init(use_dynamic_expansion=True)."
            )
        validation.check_padding_keys_of(config.traits)
        return config

    def layer_arguments(self) -> dict[str, Any]:
        """The arguments that `parse` turns back into this, less the seed and the optimizer."""
        return {
            "dim": self.dim,
            "row_dtype": self.row_dtype,
            "embeddings_initializer": self.initializer.config,
            "embeddings_regularizer": self.regularizer.config,
            "embeddings_constraint": self.constraint.config,
            "decay_absent_rows": self.decay_absent_rows,
            "default_value": self.default_value,
            "padding_idx": self.padding_idx,
            "padding_keys": list(self.padding_keys) or None,
            "padding_keys_mask": bool(self.padding_keys),
            "padding_keys_len": self.padding_keys_len,
            "mask_zero": self.mask_zero,
            "keep_strings": self.keep_strings,
            "device_vocabulary_size": self.device_vocabulary_size,
            "host_vocabulary_size": self.host_vocabulary_size,
            "ssd_vocabulary_size": self.ssd_vocabulary_size,
            "ssd_data_path": list(self.ssd_data_path) or None,
            "when_full": self.when_full,
            **dataclasses.asdict(self.thresholds),
            "send_count": self.send_count,
            "all2all_gradients_op": self.all2all_gradients_op,
            "is_dp": self.is_dp,
            "is_grad": self.is_grad,
            "is_save": self.is_save,
        }

    @property
    def padding(self) -> list[int]:
        """Every key that is masked, and left out of bags."""
        index = [] if self.padding_idx is None else [self.padding_idx]
        return list(dict.fromkeys(self.padding_keys + index + [0] * self.mask_zero))

    @property
    def step_settings(self) -> dict[str, float]:
        """All the numbers that the C++ step reads by name."""
        return {
            **self.optimizer.hyperparameters,
            **self.regularizer.settings,
            **self.constraint.settings,
            "decay_absent_rows": float(self.decay_absent_rows),
        }

    @property
    def traits(self) -> runtime.TableTraits:
        return runtime.TableTraits(self.name, bool(self.padding_keys), self.is_dp, self.is_grad)

    @property
    def mode(self) -> str:
        return "SSD" if self.ssd_vocabulary_size else "DDR" if self.host_vocabulary_size else "HBM"

    @property
    def capacity(self) -> tuple[int, str]:
        """The most rows, and the argument that sets it; 0 for a growing table."""
        if self.ssd_vocabulary_size:
            rows = min(self.host_vocabulary_size + self.ssd_vocabulary_size, arguments.INT64_MAX)
            return rows, "host_vocabulary_size + ssd_vocabulary_size"
        if self.host_vocabulary_size:
            return self.host_vocabulary_size, "host_vocabulary_size"
        if self.device_vocabulary_size and not self.settings.use_dynamic_expansion:
            return self.device_vocabulary_size, "device_vocabulary_size"
        return 0, ""

    @property
    def evicts(self) -> bool:
        return self.when_full != "error"

    @property
    def halving_period(self) -> int:
        """In ids of all ranks, so that every shard's counts age together."""
        return min(max(_IDS_TO_HALVE * self.capacity[0], 1), arguments.INT64_MAX)

    def check_lookup(self, feature: Any, send_count: Any, training: bool) -> int:
        """Runs the rules of one lookup. Returns the limit on its distinct keys, or 0 for none."""
        if send_count is None:
            send_count = self.send_count
        if send_count is None and self.padding_keys:
            send_count = self.padding_keys_len
        ranks = 1 if self.is_dp else rank_count()
        device = self.device_vocabulary_size
        table_params = {
            "table_name": self.name,
            "is_hbm": self.host_vocabulary_size == 0,
            "slice_device_vocabulary_size": None if device is None else -(-device // ranks),
            "slice_host_vocabulary_size": -(-self.host_vocabulary_size // ranks),
        }
        validation.check_emb_lookup_params(table_params, feature, send_count, training)
        if runtime.current.settings.use_dynamic:
            return 0
        return min(int(send_count), arguments.INT64_MAX)


def _plain(value: Any) -> Any:
    return int(value) if arguments.is_integer(value) else value


def dim_of(given: Any, is_hbm: bool = True) -> int:
    shape = _dim_as_shape(given)
    validation.check_emb_init_params(is_hbm, shape)
    return arguments.integer("dim", shape[0], 1, MAX_DIM)


def _dim_as_shape(dim: Any) -> Any:
    if hasattr(dim, "rank"):  # a tf.TensorShape
        return dim
    sizes = dim if isinstance(dim, list | tuple) or np.ndim(dim) else [dim]
    return tuple(arguments.integer("dim", size, 1, MAX_DIM) for size in sizes)


def _row_dtype(given: Any, initializer: initializer_spec.InitializerSpec) -> str:
    name = getattr(given, "name", getattr(given, "__name__", given))  # TensorFlow's, or NumPy's
    name = arguments.choice("row_dtype", name, tuple(ROW_DTYPES))
    if name != "float32" and initializer.reach > ROW_DTYPES[name]:
        raise ValueError(
            f"`embeddings_initializer` gives values up to {initializer.reach:g}, which "
            f"row_dtype={name!r} cannot hold. Use a smaller range or a wider type."
        )
    return name


def _ssd_folders(given: Any, ssd_size: int, host_size: int) -> list[str]:
    if ssd_size and not host_size:
        raise ValueError(
            f"ssd_vocabulary_size={ssd_size} needs rows in RAM too. Set `host_vocabulary_size` to "
            "the number of rows to keep there."
        )
    folders = given if isinstance(given, list | tuple) else [] if given is None else [given]
    if not all(isinstance(folder, str | os.PathLike) for folder in folders):
        raise TypeError(
            f"`ssd_data_path` must be a folder or a list of them. Received: ssd_data_path={given!r}"
        )
    names = [os.path.expanduser(folder) for folder in folders]
    if bool(names) != bool(ssd_size):
        raise ValueError(
            "`ssd_data_path` and a positive `ssd_vocabulary_size` go together: give both or "
            f"neither. Received: ssd_data_path={given!r}, ssd_vocabulary_size={ssd_size}"
        )
    if any(not name or "://" in name or "\0" in name for name in names):
        raise ValueError(
            f"`ssd_data_path` must name local folders. Received: ssd_data_path={given!r}"
        )
    return names


def _seed(seed: Any) -> int:
    if seed is None:
        # Keras draws its own default seeds from `random`, which set_random_seed seeds.
        return random.getrandbits(53)
    return arguments.integer("seed", seed)


def _default_value(value: Any, dim: int) -> float | list[float]:
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or array.shape not in ((), (dim,)):
        raise ValueError(
            f"`default_value` must be a number, or a list of dim={dim} numbers. "
            f"Received: default_value={value!r}"
        )
    return array.astype(float).tolist()
