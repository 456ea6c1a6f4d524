"""`FeatureSpec`."""

from collections.abc import Hashable
from typing import Any

from mxrec._base import runtime
from mxrec._recsdk import recsdk_arguments


class FeatureSpec:
    """Says where a feature's ids lie in a batch, for `sparse_lookup`.

    Args:
        name: The feature's name.
        table_name: If given, the only table in which the feature may be looked up.
        index_key: The feature's key in a batch. Defaults to `name`.
        access_threshold: As in `SparseEmbedding`, or -1 for none. The table takes on the thresholds
            when the spec is first looked up in it.
        eviction_threshold: In seconds, or -1 for none. Training then needs timestamps.
        is_timestamp: If True, the feature holds no ids but a timestamp for each sample, or one for
            the batch. They apply to the table `table_name`, or else to all tables. `sparse_lookup`
            uses the newest such spec.
        batch_size: Has no effect: a lookup takes the shape of its ids, as in RecSDK.
        faae_coefficient: What each occurrence adds to a key's count towards `access_threshold`.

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
        batch_size: int | None = None,
        faae_coefficient: int | None = 1,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"`name` must be a non-empty string. Received: name={name!r}")
        recsdk_arguments.check(FeatureSpec, {"batch_size": batch_size})
        self.name = name
        self.table_name = table_name
        self.index_key = name if index_key is None else index_key
        self._thresholds = recsdk_arguments.thresholds(
            access_threshold, eviction_threshold, faae_coefficient
        )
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
