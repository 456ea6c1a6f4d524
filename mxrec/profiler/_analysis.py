"""The rules that turn a matrix into findings."""

import collections
import dataclasses
import enum
import math
from collections.abc import Iterable, Mapping, Sequence

from mxrec.profiler._matrix import Link, Links, Matrix, RankTimes, Standard

TOTAL = "Total"
_SLOW_LINK_SHARE = 0.8
_GOOD_UTILIZATION = 0.8
_ENOUGH_LARGE_PACKETS = 0.8
_MUCH_WAITING = 0.2
# A figure that is at a threshold but for rounding, such as 14.4 / 18, counts as at it.
_ROUNDING = 1e-12


class Finding(enum.StrEnum):
    WELL_USED = "well_used"
    SMALL_PACKETS = "small_packets"
    UNDERUSED = "underused"


@dataclasses.dataclass(frozen=True)
class Rating:
    """How well a link, or the mean of several, does. None stands for unknown."""

    bandwidth_gb_s: float | None
    utilization: float | None
    large_packet_ratio: float | None

    @classmethod
    def of(cls, link: Link, standard: Standard | None) -> "Rating":
        bandwidth = link.bandwidth_gb_s
        return cls(bandwidth, _utilization(bandwidth, standard), link.large_packet_ratio)

    @property
    def finding(self) -> Finding | None:
        if self.utilization is None or not self.bandwidth_gb_s:
            return None
        if self.utilization >= _GOOD_UTILIZATION - _ROUNDING:
            return Finding.WELL_USED
        ratio = self.large_packet_ratio
        if ratio is not None and ratio < _ENOUGH_LARGE_PACKETS - _ROUNDING:
            return Finding.SMALL_PACKETS
        return Finding.UNDERUSED


@dataclasses.dataclass(frozen=True)
class Transport:
    """One op's use of one transport."""

    name: str
    standard: Standard | None
    links: list[Link]
    size_mb: float
    time_ms: float
    time_ratio: float
    mean: Rating
    slowest_link: Link | None  # only if it is well below the mean

    @property
    def slow_link(self) -> Link | None:
        """The slowest link, unless that is a rank's copy to itself."""
        link = self.slowest_link
        return link if link and link.src != link.dst else None


@dataclasses.dataclass(frozen=True)
class Op:
    name: str
    time_ms: float
    transports: list[Transport]  # the one that took longest first


@dataclasses.dataclass(frozen=True)
class Analysis:
    ops: list[Op]  # the total last
    ranks: list[RankTimes]
    slow_rank: int | None
    uneven_links: bool
    warnings: list[str]

    @property
    def total(self) -> Op:
        return self.ops[-1]

    def longest_ops(self) -> list[Op]:
        return sorted(self.ops[:-1], key=lambda op: -op.time_ms)


def analyse(matrix: Matrix, bandwidths: Mapping[str, float]) -> Analysis:
    """`bandwidths` replace the matrix's standard GB/s of those transports."""
    standards = dict(matrix.standards)
    for name, value in bandwidths.items():
        standards[name] = standards.get(name, Standard(value))._replace(bandwidth_gb_s=value)

    total = Links()
    for links in matrix.ops.values():
        for key, link in links.items():
            total.add(key, link.size_mb, link.time_ms, link.packets, link.large_packets)
    ops = [
        _analyse_op(f"{name} (op)" if name == TOTAL else name, links, standards)
        for name, links in matrix.ops.items()
    ]
    ops.append(_analyse_op(TOTAL, total, standards))

    used = {transport.name for transport in ops[-1].transports}
    warnings = [
        *matrix.warnings,
        *(f"--bandwidth names {name}, which no link uses." for name in bandwidths.keys() - used),
        *(f"{op.name} took no time, so it gets no advice." for op in ops if not op.time_ms),
    ]
    return Analysis(ops, matrix.ranks, *_judge_waits(matrix.ranks), warnings)


def _analyse_op(name: str, links: Links, standards: Mapping[str, Standard]) -> Op:
    groups = collections.defaultdict(list)
    for link in links.values():
        groups[link.transport].append(link)
    op_time = math.fsum(link.time_ms for link in links.values())
    transports = [
        _analyse_transport(transport, standards.get(transport), group, op_time)
        for transport, group in groups.items()
    ]
    return Op(name, op_time, sorted(transports, key=lambda transport: -transport.time_ms))


def _analyse_transport(
    name: str, standard: Standard | None, links: list[Link], op_time: float
) -> Transport:
    time = math.fsum(link.time_ms for link in links)
    bandwidth = _mean(link.bandwidth_gb_s for link in links)
    large_packet_ratio = _mean(link.large_packet_ratio for link in links)
    moving = (link for link in links if link.size_mb and link.time_ms)
    slowest = min(moving, key=lambda link: link.size_mb / link.time_ms, default=None)
    if slowest and bandwidth:
        share = slowest.size_mb / slowest.time_ms / bandwidth
        slowest = slowest if share <= _SLOW_LINK_SHARE + _ROUNDING else None
    return Transport(
        name,
        standard,
        links,
        size_mb=math.fsum(link.size_mb for link in links),
        time_ms=time,
        time_ratio=time / op_time if op_time else 0.0,
        mean=Rating(bandwidth, _utilization(bandwidth, standard), large_packet_ratio),
        slowest_link=slowest,
    )


def _judge_waits(ranks: Sequence[RankTimes]) -> tuple[int | None, bool]:
    """The slow rank, and whether links are uneven."""
    worst = max(ranks, key=lambda times: times.wait_ratio, default=None)
    if worst is None or worst.wait_ratio <= _MUCH_WAITING + _ROUNDING:
        return None, False
    if worst.first_wait_ratio <= _MUCH_WAITING + _ROUNDING:
        return None, True
    return min(ranks, key=lambda times: times.wait_ms).rank, False


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return math.fsum(known) / len(known) if known else None


def _utilization(bandwidth: float | None, standard: Standard | None) -> float | None:
    return None if bandwidth is None or standard is None else bandwidth / standard.bandwidth_gb_s
