"""The whole analysis as JSON."""

import dataclasses
import json
from typing import Any

from mxrec.profiler import _advice
from mxrec.profiler._analysis import Analysis, Op, Rating, Transport
from mxrec.profiler._matrix import Link, Standard


def render(analysis: Analysis) -> str:
    document = {
        "verdict": [f"{headline} {detail}" for headline, detail, _ in _advice.verdict(analysis)],
        "slow_rank": analysis.slow_rank,
        "uneven_links": analysis.uneven_links,
        "warnings": analysis.warnings,
        "ranks": [
            dataclasses.asdict(times)
            | {"wait_ratio": times.wait_ratio, "first_wait_ratio": times.first_wait_ratio}
            for times in analysis.ranks
        ],
        "ops": [
            {
                "name": op.name,
                "time_ms": op.time_ms,
                "transports": {each.name: _transport(op, each) for each in op.transports},
            }
            for op in analysis.ops
        ],
    }
    return json.dumps(document, allow_nan=False)


def _transport(op: Op, transport: Transport) -> dict[str, Any]:
    standard, mean = transport.standard, transport.mean
    slowest = None
    if link := transport.slowest_link:
        slowest = _link(link, standard) | {
            "finding": Rating.of(link, standard).finding,
            "advice": _advice.for_slowest_link(op, transport),
        }
    return {
        "time_ratio": transport.time_ratio,
        "time_ms": transport.time_ms,
        "size_mb": transport.size_mb,
        "standard_gb_s": standard.bandwidth_gb_s if standard else None,
        "large_packet_mb": standard.large_packet_mb if standard else None,
        "mean_bandwidth_gb_s": mean.bandwidth_gb_s,
        "mean_utilization": mean.utilization,
        "mean_large_packet_ratio": mean.large_packet_ratio,
        "finding": mean.finding,
        "advice": _advice.for_mean(op, transport),
        "slowest_link": slowest,
        "links": [_link(link, standard) for link in transport.links],
    }


def _link(link: Link, standard: Standard | None) -> dict[str, Any]:
    return {
        "src": link.src,
        "dst": link.dst,
        "size_mb": link.size_mb,
        "time_ms": link.time_ms,
        **vars(Rating.of(link, standard)),
    }
