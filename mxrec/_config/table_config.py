"""The arguments of `SparseEmbedding` that describe its table, checked and normalised."""

import dataclasses
import os
import random
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import numpy as np

from mxrec._base import runtime
from mxrec._base.arguments import (
    INT64_MAX,
    boolean,
    choice,
    integer,
    is_integer,
    optional_integer,
)
from mxrec._comm.launchers import rank_count
from mxrec._config import initializer_spec, optimizer_spec, validation
from mxrec._config.initializer_spec import InitializerSpec
from mxrec._config.options import Options
from mxrec._config.regularizer_spec import Spec, parse_constraint, parse_regularizer

MAX_DIM = 8192
_MAX_COUNT = 2**31 - 1
# Each type of row, with its largest value.
ROW_DTYPES = {"float32": 3.4028234e38, "bfloat16": 3.3895313e38, "float16": 65504.0}
# The values of `all2all_gradients_op`: a step takes the mean or the sum of the ranks' gradients.
MEAN_OF_RANKS, SUM_OF_RANKS = "sum_gradients_and_div_by_ranksize", "sum_gradients"
# LFU halves its counts each time a table has trained on this many ids for each row of its capacity.
_IDS_TO_HALVE = 10
# Any other table halves its counts after this many ids, so that few reach the most that they hold.
_IDS_TO_HALVE_COUNTS = 2**26
# A padding key below this was given as an integer: no string's hash is likely to be so small.
_LEAST_HASH = 2**32


def _as_given(_name: str, value: Any) -> Any:
    """Checks nothing. It is for an argument that is checked together with others."""
    return int(value) if is_integer(value) else value


def _row_dtype(name: str, given: Any) -> str:
    # It may be a type of TensorFlow or of NumPy.
    return choice(name, getattr(given, "name", getattr(given, "__name__", given)), (*ROW_DTYPES,))


def _folders(name: str, given: Any) -> list[str]:
    folders = given if isinstance(given, list | tuple) else [] if given is None else [given]
    if not all(isinstance(folder, str | os.PathLike) for folder in folders):
        raise TypeError(f"`{name}` must be a folder or a list of them. Received: {name}={given!r}")
    paths = [os.path.expanduser(folder) for folder in folders]
    if any(not path or "://" in path or "\0" in path for path in paths):
        raise ValueError(f"`{name}` must name local folders. Received: {name}={given!r}")
    return paths


@dataclasses.dataclass(frozen=True)
class Storage(Options):
    row_dtype: Annotated[str, _row_dtype]
    keep_strings: Annotated[bool, boolean]
    device_vocabulary_size: Annotated[int | None, partial(optional_integer, low=1)]
    host_vocabulary_size: Annotated[int, partial(integer, low=0)]
    ssd_vocabulary_size: Annotated[int, partial(integer, low=0)]
    ssd_data_path: Annotated[list[str], _folders]
    when_full: Annotated[str, partial(choice, choices=("error", "lru", "lfu"))]
    count_keys: Annotated[bool, boolean]

    def __post_init__(self) -> None:
        if self.count_keys and self.when_full == "lru":
            raise ValueError(
                "A key has one score, and when_full='lru' needs it for the key's last step. To "
                "count keys in a table that evicts, use when_full='lfu'."
            )
        if (size := self.ssd_vocabulary_size) and not self.host_vocabulary_size:
            raise ValueError(
                f"ssd_vocabulary_size={size} needs rows in RAM too. Set `host_vocabulary_size` to "
                "the number of rows to keep there."
            )
        if bool(self.ssd_data_path) != bool(size):
            raise ValueError(
                "`ssd_data_path` and a positive `ssd_vocabulary_size` go together: give both or "
                f"neither. Received: ssd_data_path={self.ssd_data_path}, ssd_vocabulary_size={size}"
            )

    @property
    def mode(self) -> str:
        return "SSD" if self.ssd_vocabulary_size else "DDR" if self.host_vocabulary_size else "HBM"

    @property
    def evicts(self) -> bool:
        return self.when_full != "error"

    @property
    def scoring(self) -> str | None:
        """The policy by which the table scores its keys, whether or not it evicts by them."""
        return self.when_full if self.evicts else "lfu" if self.count_keys else None


@dataclasses.dataclass(frozen=True)
class Thresholds(Options):
    access_threshold: Annotated[int | None, partial(optional_integer, low=0, high=_MAX_COUNT)]
    eviction_threshold: Annotated[int | None, partial(optional_integer, low=0)]
    faae_coefficient: Annotated[int, partial(integer, low=1, high=_MAX_COUNT)]


@dataclasses.dataclass(frozen=True)
class Padding(Options):
    mask_zero: Annotated[bool, boolean]
    padding_idx: Annotated[int | None, optional_integer]
    padding_keys: Annotated[list[int], _as_given]
    padding_keys_mask: Annotated[bool, lambda _, value: bool(value)]
    padding_keys_len: Annotated[int | None, _as_given]
    # Whether string ids are accepted although the padding is an integer, which none of them equals.
    is_lenient: bool = False

    @property
    def keys(self) -> list[int]:
        """Every key that is masked, and left out of bags."""
        index = [] if self.padding_idx is None else [self.padding_idx]
        return list(dict.fromkeys(self.padding_keys + index + [0] * self.mask_zero))

    @property
    def integer_key(self) -> int | None:
        return next((key for key in self.keys if key < _LEAST_HASH), None)

    def check_strings(self, table_name: str) -> None:
        if self.integer_key is not None and not self.is_lenient:
            raise ValueError(
                f"Table '{table_name}' pads with the integer {self.integer_key}, which no string "
                'id equals. Give the string that means "nothing", such as padding_idx="".'
            )


@dataclasses.dataclass(frozen=True)
class TableConfig(Options):
    name: str
    dim: Annotated[int, _as_given]
    storage: Storage
    admission: Thresholds
    padding: Padding
    embeddings_initializer: Annotated[InitializerSpec, initializer_spec.parse]
    embeddings_regularizer: Annotated[Spec, parse_regularizer]
    embeddings_constraint: Annotated[Spec, parse_constraint]
    decay_absent_rows: Annotated[bool, boolean]
    default_value: Annotated[float | list[float], _as_given]
    send_count: Annotated[Any, _as_given]  # It is checked on lookup, and only in static mode.
    all2all_gradients_op: Annotated[str, partial(choice, choices=(MEAN_OF_RANKS, SUM_OF_RANKS))]
    is_dp: Annotated[bool, boolean]
    is_grad: Annotated[bool, boolean]
    is_save: Annotated[bool, boolean]
    optimizer: optimizer_spec.OptimizerSpec
    settings: runtime.Settings  # as they were when the table was created
    seed: int = 0
    seed_was_drawn: bool = False

    @classmethod
    def parse(cls, name: str, given: Mapping[str, Any]) -> "TableConfig":
        """Checks the arguments of `SparseEmbedding`, which `given` holds by name."""
        host_size = integer("host_vocabulary_size", given["host_vocabulary_size"], low=0)
        dim = dim_of(given["dim"], is_hbm=host_size == 0)
        padding_keys = validation.check_and_format_emb_padding_keys(
            given["padding_keys"], given["padding_keys_mask"], given["padding_keys_len"]
        )
        default = _default_value(given["default_value"], dim)
        storage = Storage.of(given)
        rows = storage.host_vocabulary_size + storage.ssd_vocabulary_size
        initializer = initializer_spec.for_matrix(
            given["embeddings_initializer"], rows or storage.device_vocabulary_size, dim
        )
        config = cls.of(
            {
                **given,
                "embeddings_initializer": initializer,
                "dim": dim,
                "padding_keys": padding_keys,
                "default_value": default,
            },
            name=name,
            optimizer=optimizer_spec.parse(given["optimizer"]),
            settings=runtime.current.settings,
        )
        config._check_combinations()
        seed = config.embeddings_initializer.seed if given["seed"] is None else given["seed"]
        if seed is None:
            # Keras also draws its default seeds from `random`, which set_random_seed seeds.
            return dataclasses.replace(config, seed=random.getrandbits(53), seed_was_drawn=True)
        return dataclasses.replace(config, seed=integer("seed", seed))

    def _check_combinations(self) -> None:
        storage, reach = self.storage, self.embeddings_initializer.reach
        if storage.row_dtype != "float32" and reach > ROW_DTYPES[storage.row_dtype]:
            raise ValueError(
                f"`embeddings_initializer` gives values up to {reach:g}, which "
                f"row_dtype={storage.row_dtype!r} cannot hold. Use a smaller range or a wider type."
            )
        if self.padding.mask_zero and storage.keep_strings:
            raise ValueError(
                "mask_zero=True is for integer ids, and keep_strings=True for strings. To mask a "
                'string, give it as `padding_idx`, such as padding_idx="".'
            )
        # Fail now: this padding can never match a string id. -1 may be create_table's default.
        if storage.keep_strings and self.padding.integer_key != -1:
            self.padding.check_strings(self.name)
        if storage.evicts and not self.capacity[0]:
            raise ValueError(
                f"Table '{self.name}' has when_full={storage.when_full!r}, but grows and is never "
                "full. Bound it with `host_vocabulary_size`, or with `device_vocabulary_size` and "
                "without mxrec.init(use_dynamic_expansion=True)."
            )
        if self.admission.access_threshold is None and self.admission.faae_coefficient != 1:
            raise ValueError(
                f"faae_coefficient={self.admission.faae_coefficient} weighs a key's count towards "
                "`access_threshold`. Give that too, or leave it out."
            )
        validation.check_padding_keys_of(self)

    def with_lenient_padding(self) -> "TableConfig":
        return dataclasses.replace(self, padding=dataclasses.replace(self.padding, is_lenient=True))

    @property
    def step_settings(self) -> dict[str, float]:
        """All the numbers that the C++ step reads by name."""
        return {
            **self.optimizer.hyperparameters,
            **self.embeddings_regularizer.settings,
            **self.embeddings_constraint.settings,
            "decay_absent_rows": float(self.decay_absent_rows),
        }

    @property
    def capacity(self) -> tuple[int, str]:
        """The most rows that the table holds, or 0 if it grows, and the argument that says so."""
        host, ssd = self.storage.host_vocabulary_size, self.storage.ssd_vocabulary_size
        if ssd:
            return min(host + ssd, INT64_MAX), "host_vocabulary_size + ssd_vocabulary_size"
        if host:
            return host, "host_vocabulary_size"
        if self.storage.device_vocabulary_size and not self.settings.use_dynamic_expansion:
            return self.storage.device_vocabulary_size, "device_vocabulary_size"
        return 0, ""

    @property
    def halving_period(self) -> int:
        """The number of ids after which LFU halves its counts.

        It counts the ids of all ranks, so that the counts of all shards age together.
        """
        if self.storage.count_keys and not self.storage.evicts:
            return _IDS_TO_HALVE_COUNTS
        return min(max(_IDS_TO_HALVE * self.capacity[0], 1), INT64_MAX)

    @property
    def sends_16_bits(self) -> bool:
        """Whether rows and gradients are rounded to 16 bits between ranks, in training."""
        return self.settings.wire_dtype != "float32"

    def check_lookup(self, feature: Any, send_count: Any, training: bool) -> int:
        """Validates one lookup. Returns the limit on its distinct keys, or 0 for none."""
        if send_count is None:
            send_count = self.send_count
        if send_count is None and self.padding.padding_keys:
            send_count = self.padding.padding_keys_len
        ranks = 1 if self.is_dp else rank_count()
        device, host = self.storage.device_vocabulary_size, self.storage.host_vocabulary_size
        table_params = {
            "table_name": self.name,
            "is_hbm": host == 0,
            "slice_device_vocabulary_size": None if device is None else -(-device // ranks),
            "slice_host_vocabulary_size": -(-host // ranks),
        }
        validation.check_emb_lookup_params(table_params, feature, send_count, training)
        return 0 if runtime.current.settings.use_dynamic else min(int(send_count), INT64_MAX)


def dim_of(given: Any, is_hbm: bool = True) -> int:
    shape = given
    if not hasattr(given, "rank"):  # A tf.TensorShape has one.
        sizes = given if isinstance(given, list | tuple) or np.ndim(given) else [given]
        shape = tuple(integer("dim", size, 1, MAX_DIM) for size in sizes)
    validation.check_emb_init_params(is_hbm, shape)
    return integer("dim", shape[0], 1, MAX_DIM)


def _default_value(value: Any, dim: int) -> float | list[float]:
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or array.shape not in ((), (dim,)):
        raise ValueError(
            f"`default_value` must be a number, or a list of dim={dim} numbers. "
            f"Received: default_value={value!r}"
        )
    return array.astype(float).tolist()
