"""`FeatureSpec`."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec

from mxrec._base import runtime, stack
from mxrec._config import recsdk_arguments
from mxrec._config.thresholds import Thresholds

P = ParamSpec("P")
# What RecSDK takes after `is_timestamp`, where this class's released order differs.
_LAST = "batch_size", "faae_coefficient"


def _in_either_order(initialize: Callable[P, None]) -> Callable[P, None]:
    """A seventh argument is the coefficient, unless the call has that elsewhere."""

    @functools.wraps(initialize)
    def call(*given: Any, **keywords: Any) -> None:
        rest = given[7:]  # The first is `self`.
        if len(rest) > 1 or (rest and "faae_coefficient" in keywords):
            keywords = recsdk_arguments.as_keywords("FeatureSpec", _LAST, rest, keywords)
            given = given[:7]
        elif rest and rest[0] is not None and "batch_size" not in keywords:
            stack.warn_user(
                f"FeatureSpec {given[1]!r} reads its seventh argument as faae_coefficient="
                f"{rest[0]!r}, where RecSDK has `batch_size`. Pass it by the keyword that you mean."
            )
        initialize(*given, **keywords)

    return call


class FeatureSpec:
    """Says where a feature's ids lie in a batch, for `sparse_lookup`.

    Ascend RecSDK has `batch_size` in the seventh place, so pass that and `faae_coefficient` as
    keywords. A seventh argument alone is read as the coefficient, with a warning.

    Args:
        name: The feature's name.
        table_name: If given, the only table in which the feature may be looked up.
        index_key: The feature's key in a batch. Defaults to `name`.
        access_threshold: As in `SparseEmbedding`, or -1 for none. The table takes on the thresholds
            when the spec is first looked up in it.
        eviction_threshold: As in `SparseEmbedding`, or -1 for none.
        is_timestamp: If True, the feature is no ids but a timestamp for each sample, or one for the
            batch. It serves the table `table_name`, or else all. `sparse_lookup` uses the newest
            such spec.
        faae_coefficient: What each occurrence adds to a key's count towards `access_threshold`.
        batch_size: Has no effect: a lookup takes the shape of its ids, as in RecSDK.

    Attributes:
        initialized: Whether `bind` has been called.
        pipeline_mode: The values of `is_training` that it has been called with.
    """

    @_in_either_order
    def __init__(
        self,
        name: str,
        table_name: str | None = None,
        index_key: Hashable | None = None,
        access_threshold: int | None = None,
        eviction_threshold: int | None = None,
        is_timestamp: bool | None = None,
        faae_coefficient: int | None = 1,
        *,
        batch_size: int | None = None,
    ) -> None:
        if not isinstance(name, str) or not name:
            raise ValueError(f"`name` must be a non-empty string. Received: name={name!r}")
        recsdk_arguments.check(FeatureSpec, {"batch_size": batch_size})
        self.name = name
        self.table_name = table_name
        self.index_key = name if index_key is None else index_key
        self._thresholds = Thresholds.of_recsdk(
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
