"""Reads the `communication_matrix.json` files of Ascend's profiler."""

import collections
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mxrec._base import bounded_json
from mxrec.profiler._matrix import Links, Matrix, Standard

# For all files together. One op on 1,024 ranks takes about 200 MB.
MAX_BYTES = 512 * 2**20
# In one file. A link is one object, of about five values.
_MOST_OBJECTS, _MOST_VALUES = 3_000_000, 18_000_000
STANDARDS = {"HCCS": Standard(18, 32), "PCIE": Standard(20, 32), "RDMA": Standard(12.5, 0.5)}

_LINK = re.compile(r"\s*([0-9]{1,9})\s*-\s*([0-9]{1,9})\s*")
_STEP = re.compile(r"step[0-9]*", re.IGNORECASE)
_SAMPLE = re.compile(r"(.*)-(?:top[0-9]+|middle|bottom[0-9]+)")
_SUMS = "total op info", "total hccl operators"
_MAX_DEPTH = 4
_METADATA = "profiler_metadata.json"
_OWN_RANKS = (
    f"Some ranks are their group's own, and may not be the job's, since no {_METADATA} one folder "
    "above the file's names that group."
)


def read(paths: Sequence[Path]) -> Matrix:
    reader = _Reader()
    for path in paths:
        try:
            reader.add(path)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    return reader.finish()


class _Reader:
    def __init__(self) -> None:
        self._ops: dict[tuple[str, str], Links] = collections.defaultdict(Links)
        self._seen: dict[tuple[str, str, str], set[object]] = collections.defaultdict(set)
        self._warnings: dict[str, None] = {}

    def add(self, path: Path) -> None:
        has_links, content = False, _load(path)
        # A whole cluster's file has its steps under its groups, and global ranks already.
        is_merged = isinstance(content, dict) and any(k == "p2p" or k[:1] == "(" for k in content)
        is_merged = is_merged and any(step for step, _, _ in _find_ops(content))
        groups = {} if is_merged else _global_ranks(path)
        for step, key, siblings in _find_ops(content):
            name, at, group = key.partition("@")
            if name.lower() in _SUMS:
                continue
            if sample := _SAMPLE.fullmatch(name):
                name = sample[1]
                if siblings.get(f"{name}-total{at}{group}"):
                    continue
                self._warn(f"{path}: {name} has no -total entry, so only its samples are counted.")
            has_links = True
            if group and group not in groups and not is_merged:
                self._warn(_OWN_RANKS)
            links, seen = self._ops[name, group], self._seen[step, name, group]
            has_repeats = False
            for link_name, fields in siblings[key].items():
                try:
                    entry = _parse_link(link_name, fields, groups.get(group))
                except ValueError as error:
                    raise ValueError(f"link {link_name!r} of {key!r} {error}") from None
                if entry in seen:
                    has_repeats = True
                else:
                    seen.add(entry)
                    links.add(*entry)
            if has_repeats and not sample:
                self._warn(f"{path} repeats entries that were read already; each counts once.")
        if not has_links:
            raise ValueError("it holds no op with a link, so it is not a communication matrix")

    def finish(self) -> Matrix:
        groups = collections.Counter(name for name, _ in self._ops)
        ops = {
            f"{name}@{group}" if groups[name] > 1 and group else name: links
            for (name, group), links in self._ops.items()
        }
        return Matrix(ops, dict(STANDARDS), warnings=list(self._warnings))

    def _warn(self, text: str) -> None:
        self._warnings[text] = None


def _load(path: Path) -> Any:
    # A pipe has no size to check beforehand.
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ValueError(f"the input is larger than the limit of {MAX_BYTES >> 20:,} MiB")
    if not content or content.isspace():
        raise ValueError("the file is empty")
    try:
        return bounded_json.loads(content, _MOST_OBJECTS, _MOST_VALUES)
    except bounded_json.TooLarge:
        raise
    except RecursionError:
        raise ValueError("it is nested too deeply to be a communication matrix") from None
    except ValueError as error:
        raise ValueError(f"it is not JSON, or is cut short ({error})") from None


def _global_ranks(path: Path) -> dict[str, list[int]]:
    """For each group, by the number that its ops carry: the job's rank for each of its own."""
    metadata = path.resolve().parent.parent / _METADATA
    if not metadata.is_file():
        return {}
    try:
        groups = _load(metadata).get("parallel_group_info") or {}
        return {
            _group_number(name): list(map(int, group["global_ranks"]))
            for name, group in groups.items()
        }
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(
            f"its {metadata} does not give each group's global_ranks: {error}"
        ) from None


def _group_number(name: str) -> str:
    high = low = 0
    for code in map(ord, name):
        high, low = (high * 29 + code) % 2**32, (low * 131 + code) % 2**32
    return str(high << 32 | low)


def _find_ops(node: Any, step: str = "", depth: int = 1) -> Iterator[tuple[str, str, Any]]:
    """Each op's step, its key, and the object that holds it. An op is known by its links."""
    if not isinstance(node, dict) or depth > _MAX_DEPTH:
        return
    for key, child in node.items():
        if isinstance(child, dict) and any(map(_is_link, child, child.values())):
            yield step, key, node
        else:
            yield from _find_ops(child, key.lower() if _STEP.fullmatch(key) else step, depth + 1)


def _is_link(name: str, fields: Any) -> bool:
    """By its name or by its fields, so that a fault in either is reported."""
    return bool(_LINK.fullmatch(name)) or (isinstance(fields, dict) and "Transport Type" in fields)


def _parse_link(
    name: str, fields: Any, members: list[int] | None
) -> tuple[tuple[int, int, str], float, float]:
    if not (ranks := _LINK.fullmatch(name)):
        raise ValueError("is not named src-dst")
    if not isinstance(fields, dict) or "Transport Type" not in fields:
        raise ValueError("has no 'Transport Type'")
    if not isinstance(transport := fields["Transport Type"], str | None):
        raise ValueError(f"has 'Transport Type' = {transport!r:.40}, which is not a name")
    source, target = int(ranks[1]), int(ranks[2])
    if members is not None:
        if max(source, target) >= len(members):
            raise ValueError(f"is outside its group, which has {len(members)} ranks in {_METADATA}")
        source, target = members[source], members[target]
    key = source, target, (transport or "").strip().upper() or "UNKNOWN"
    return key, _number(fields, "Transit Size(MB)"), _number(fields, "Transit Time(ms)")


def _number(fields: dict[str, Any], name: str) -> float:
    if name not in fields:
        raise ValueError(f"has no {name!r}")
    value = fields[name]
    try:
        # Within these bounds, no sum or quotient overflows.
        if not isinstance(value, bool) and (1e-99 < (number := float(value)) < 1e99 or number == 0):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"has {name!r} = {value!r:.40}, which is not a number from 0 to 1e99")
