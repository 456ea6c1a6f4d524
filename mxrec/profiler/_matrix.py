"""What was measured, in one form for all sources. 1 MB is 10**6 bytes, so GB/s = MB / ms."""

import dataclasses
from typing import NamedTuple


@dataclasses.dataclass(slots=True)
class Link:
    """The sums of what one rank sent to another over one transport."""

    src: int
    dst: int
    transport: str
    size_mb: float = 0.0
    time_ms: float = 0.0
    packets: int = 0  # of those whose size is known
    large_packets: int = 0

    @property
    def bandwidth_gb_s(self) -> float | None:
        """None if data moved in no measurable time."""
        if self.time_ms:
            return self.size_mb / self.time_ms
        return None if self.size_mb else 0.0

    @property
    def large_packet_ratio(self) -> float | None:
        return self.large_packets / self.packets if self.packets else None


class Links(dict[tuple[int, int, str], Link]):
    """One op's links."""

    def add(
        self,
        key: tuple[int, int, str],
        size_mb: float,
        time_ms: float,
        packets: int = 0,
        large_packets: int = 0,
    ) -> None:
        if (link := self.get(key)) is None:
            link = self[key] = Link(*key)
        link.size_mb += size_mb
        link.time_ms += time_ms
        link.packets += packets
        link.large_packets += large_packets


class Standard(NamedTuple):
    """What a transport can do, and the packet size that it needs for that."""

    bandwidth_gb_s: float
    large_packet_mb: float | None = None


@dataclasses.dataclass
class RankTimes:
    rank: int
    wait_ms: float = 0.0
    first_wait_ms: float = 0.0  # the part of the wait before each exchange's first transfer
    transit_ms: float = 0.0

    @property
    def wait_ratio(self) -> float:
        return self.wait_ms / (self.wait_ms + self.transit_ms) if self.wait_ms else 0.0

    @property
    def first_wait_ratio(self) -> float:
        return self.first_wait_ms / (self.wait_ms + self.transit_ms) if self.wait_ms else 0.0


@dataclasses.dataclass
class Matrix:
    ops: dict[str, Links]
    standards: dict[str, Standard]
    ranks: list[RankTimes] = dataclasses.field(default_factory=list)  # all of them, or none
    warnings: list[str] = dataclasses.field(default_factory=list)
