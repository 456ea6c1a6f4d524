"""Puts findings into words."""

import collections
from typing import NamedTuple

from mxrec.profiler._analysis import Analysis, Finding, Op, Rating, Transport
from mxrec.profiler._text import figure, percent, printable

_CAUSES = {
    "RDMA": "check the switch settings, such as flow and congestion control",
    "HCCS": "check the HCCS settings and the state of its lanes",
    "PCIE": "look for contention with other devices on the PCIe bus",
    "SHM": "look for memory contention, and check rank binding (mpirun --bind-to)",
    "TCP": "check the network path: interface (btl_tcp_if_include), cable, switch, other traffic",
}
_OTHER_CAUSE = "check its settings, and what else uses it"
_NAME_WIDTH = 40
# A slow link that costs less than this share of the time does not lead the verdict.
_MINOR_COST = 0.05
# From this share of the transit time on, an underused transport is named beside the main one.
_MAJOR_SHARE = 0.2
# Packets of at least this share of the usual size do not explain why a link is slower than others.
_SIMILAR_SIZE = 0.8


class Statement(NamedTuple):
    """One point of the verdict."""

    headline: str
    detail: str
    is_minor: bool = False


def for_mean(op: Op, transport: Transport) -> str | None:
    return _advise(op, transport, transport.mean)


def for_slowest_link(op: Op, transport: Transport) -> str | None:
    if (link := transport.slowest_link) is None:
        return None
    rating = Rating.of(link, transport.standard)
    if rating.finding is Finding.SMALL_PACKETS:
        usual_mb = transport.size_mb / sum(each.packets for each in transport.links)
        if link.size_mb / link.packets >= _SIMILAR_SIZE * usual_mb:
            cause = _CAUSES.get(transport.name, _OTHER_CAUSE)
            return f"Too many small packets, yet no smaller than on faster links. First {cause}."
    return _advise(op, transport, rating)


def verdict(analysis: Analysis) -> list[Statement]:
    """At most four points: on a slow rank, on a slow link, and on two transports."""
    link = _on_slow_link(analysis) or _on_uneven_links(analysis)
    points = [_on_slow_rank(analysis), link, *_on_transports(analysis.total)]
    return sorted(filter(None, points), key=lambda point: point.is_minor)


def _advise(op: Op, transport: Transport, rating: Rating) -> str | None:
    if rating.finding is None or transport.standard is None:
        return None
    if rating.finding is Finding.WELL_USED:
        return "The bandwidth is well used."
    large = transport.standard.large_packet_mb
    if rating.finding is Finding.SMALL_PACKETS:
        remedy = "Raise the batch size, or set is_dp=True on small tables."
        if op.name.startswith("dense"):
            remedy = "The dense weights fix their size; a larger batch makes them rarer."
        return f"Too many small packets (large is over {figure(large)} MB). {remedy}"
    cause = _CAUSES.get(transport.name, _OTHER_CAUSE)
    if rating.large_packet_ratio is not None:
        return f"Packets are large enough, so {cause}."
    small = "small" if large is None else f"{figure(large)} MB or less"
    return f"Packet sizes are unknown. If many are {small}, merge them; otherwise {cause}."


def _on_slow_rank(analysis: Analysis) -> Statement | None:
    if analysis.slow_rank is None:
        return None
    most = max(analysis.ranks, key=lambda times: times.wait_ratio)
    slow = analysis.ranks[analysis.slow_rank]
    return Statement(
        f"Rank {slow.rank} is slow.",
        f"Rank {most.rank} waited {figure(most.wait_ms)} ms, {percent(most.wait_ratio)} of its "
        f"time in exchanges; rank {slow.rank} waited {figure(slow.wait_ms)} ms. Check its input "
        "pipeline, its batch sizes and what else runs on its cores.",
    )


def _on_uneven_links(analysis: Analysis) -> Statement | None:
    if not analysis.uneven_links:
        return None
    most = max(analysis.ranks, key=lambda times: times.wait_ratio)
    return Statement(
        "Links are uneven.",
        f"Ranks arrive together, yet rank {most.rank} waits {percent(most.wait_ratio)} of its time "
        "in exchanges. Compare the links' sizes and times, with --html or --json.",
    )


def _on_slow_link(analysis: Analysis) -> Statement | None:
    """Of all ops' slow links, the one that lost most time against its transport's mean."""
    candidates = [
        (link.time_ms - link.size_mb / mean, op, transport, link)
        for op in reversed(analysis.ops)
        for transport in op.transports
        if (link := transport.slow_link)
        and (mean := transport.mean.bandwidth_gb_s)
        and transport.standard
    ]
    if not candidates:
        return None
    lost, op, transport, link = max(candidates, key=lambda candidate: candidate[0])
    where = "Over all ops" if op is analysis.total else f"In {printable(op.name, _NAME_WIDTH)}"
    advice = for_slowest_link(op, transport)
    if Rating.of(link, transport.standard).finding is Finding.WELL_USED:
        advice = "It still uses its standard bandwidth well."
    cost = lost / _busiest_rank_ms(analysis.total)
    is_minor = cost < _MINOR_COST
    return Statement(
        f"Link {link.src}-{link.dst} is slow{', but costs little' * is_minor}.",
        f"{where} it moves {figure(link.bandwidth_gb_s)} GB/s against a mean of "
        f"{figure(transport.mean.bandwidth_gb_s)} for {printable(transport.name, _NAME_WIDTH)}, "
        f"which costs {figure(lost)} ms, {percent(cost)} of the busiest rank's sending time. "
        f"{advice}",
        is_minor,
    )


def _busiest_rank_ms(op: Op) -> float:
    """Ranks send side by side, so it is this time, not the sum over ranks, that a job feels."""
    times: dict[int, float] = collections.defaultdict(float)
    for transport in op.transports:
        for link in transport.links:
            times[link.src] += link.time_ms
    return max(times.values())


def _on_transports(total: Op) -> list[Statement]:
    if not total.time_ms:
        return [Statement("No verdict.", "No transfer took any time.")]
    rated = [transport for transport in total.transports if transport.mean.finding]
    if not rated:
        cause = "No data moved on a transport whose standard is known."
        return [Statement("No verdict.", f"{cause} --bandwidth NAME=GB/s gives one.")]
    wasteful = [
        transport
        for transport in rated[1:]
        if transport.mean.finding is not Finding.WELL_USED and transport.time_ratio >= _MAJOR_SHARE
    ]
    return [_on_transport(total, transport) for transport in (rated[0], *wasteful[:1])]


def _on_transport(total: Op, transport: Transport) -> Statement:
    assert transport.standard is not None
    name = printable(transport.name, _NAME_WIDTH)
    figures = (
        f"It takes {percent(transport.time_ratio)} of the transit time, at "
        f"{percent(transport.mean.utilization)} of its standard "
        f"{figure(transport.standard.bandwidth_gb_s)} GB/s."
    )
    if transport.mean.finding is Finding.WELL_USED:
        return Statement(f"{name} is well used.", figures)
    return Statement(f"{name} is underused.", f"{figures} {for_mean(total, transport)}")
