"""`FeatureSpec`."""

from collections.abc import Hashable
from typing import Any

from mxrec._base import runtime
from mxrec._config.thresholds import Thresholds


class FeatureSpec:
    """Says where a feature's ids lie in a batch, for `sparse_lookup`.

    Args:
        name: The feature's name.
        table_name: If given, the only table in which the feature may be looked up.
        index_key: The feature's key in a batch. Defaults to `name`.
        access_threshold, eviction_threshold, faae_coefficient: As in `SparseEmbedding`. The table
            takes them on when the spec is first looked up in it.
        is_timestamp: If True, the feature is no ids but the samples' timestamps, for the table
            `table_name` or else for all. `sparse_lookup` uses the newest such spec.

    Attributes:
        initialized: Whether `bind` has been called.
        pipeline_mode: The values of `is_training` that it has been called with.
    """

    def __init__(
        self,
        name: str,
        table_name: str | None = None,
        index_key: Hashable | None = None,
        access_threshold: int | None = None,
        eviction_threshold: int | None = None,
        is_timestamp: bool | None = None,
        faae_coefficient: int = 1,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"`name` must be a non-empty string. Received: name={name!r}")
        self.name = name
        self.table_name = table_name
        self.index_key = name if index_key is None else index_key
        self._thresholds = Thresholds.parse(access_threshold, eviction_threshold, faae_coefficient)
        self.access_threshold = access_threshold
        self.eviction_threshold = eviction_threshold
        self.faae_coefficient = faae_coefficient
        self.is_timestamp = is_timestamp
        self.initialized = False
        self.pipeline_mode: set[bool] = set()
        self._tensors: dict[bool, Any] = {}
        if is_timestamp:
            runtime.current.timestamp_specs[table_name] = self

    def bind(self, tensor: Any, is_training: bool) -> None:
        """Makes `tensor` the feature's ids for lookups in training, or else in inference."""
        self._tensors[bool(is_training)] = tensor
        self.pipeline_mode.add(bool(is_training))
        self.initialized = True
