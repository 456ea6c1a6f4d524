"""The arguments that set admission and eviction, of a layer or a `FeatureSpec`."""

import dataclasses
from functools import partial
from typing import Annotated

from mxrec._base.arguments import integer, optional_integer
from mxrec._config.options import Options

_MAX_COUNT = 2**31 - 1


@dataclasses.dataclass(frozen=True)
class Thresholds(Options):
    access_threshold: Annotated[int | None, partial(optional_integer, low=0, high=_MAX_COUNT)]
    eviction_threshold: Annotated[int | None, partial(optional_integer, low=0)]
    faae_coefficient: Annotated[int, partial(integer, low=1, high=_MAX_COUNT)]
