"""The table of ops and transports that the terminal and the page share."""

from mxrec.profiler._analysis import Op, Transport
from mxrec.profiler._text import figure, percent

HEADINGS = "Op", "Via", "Share", "ms", "MB", "GB/s", "Use", "Large", "Slow link"
# The others hold figures.
TEXT_COLUMNS = 0, 1, 8


def row(op: Op, transport: Transport) -> list[str]:
    link, mean = transport.slow_link, transport.mean
    return [
        op.name,
        transport.name,
        percent(transport.time_ratio),
        figure(transport.time_ms),
        figure(transport.size_mb),
        figure(mean.bandwidth_gb_s),
        percent(mean.utilization),
        percent(mean.large_packet_ratio),
        f"{link.src}-{link.dst} at {figure(link.bandwidth_gb_s)}" if link else "",
    ]
