"""Moves a round's payloads one link at a time, so that each link can be timed.

A transfer goes: the sender signals "ready", the receiver signals "go", the payload moves, the
receiver signals "done". The receiver times from its "go" until it has the payload, and the sender
from that "go" to "done". Each span holds the whole movement and needs only one clock.
"""

from collections.abc import Sequence
from time import perf_counter_ns
from typing import NamedTuple, Protocol

import numpy as np

from mxrec._comm.point_to_point import PointToPoint


class Transfer(NamedTuple):
    """One end of a payload's movement. A rank's copy to itself has only a sending end."""

    peer: int
    sent: bool
    size: int
    wait_ns: int
    transit_ns: int


class Exchange(NamedTuple):
    """One round, as one rank saw it."""

    op: str
    iteration: int
    first_wait_ns: int  # for all ranks to arrive
    last_wait_ns: int  # for all ranks to finish
    transfers: list[Transfer]


class Recorder(Protocol):
    iteration: int

    def add(self, exchange: Exchange) -> None: ...


def move(
    channel: PointToPoint, op: str, outgoing: Sequence[np.ndarray], incoming: Sequence[np.ndarray]
) -> tuple[list[Transfer], int]:
    """Fills `incoming`. Returns the transfers that held data, and the wait for all to finish."""
    rank = channel.rank
    transfers = []
    for turn in range(channel.size):
        # In each turn, a rank's partner has that rank as its partner.
        peer = (turn - rank) % channel.size
        data = outgoing[peer]
        if peer == rank:
            start = perf_counter_ns()
            incoming[rank][:] = data
            if len(data):
                transfers.append(Transfer(rank, True, len(data), 0, perf_counter_ns() - start))
            continue
        for sends in rank < peer, rank > peer:
            if sends and len(data):
                transfers.append(_send(channel, op, peer, data))
            elif not sends and len(incoming[peer]):
                transfers.append(_receive(channel, op, peer, incoming[peer]))

    # Without this barrier, a rank that a slow link held up would look late for the next round.
    start = perf_counter_ns()
    peers = (peer for peer in range(channel.size) if peer != rank)
    signals = [
        part for peer in peers for part in channel.expect_signal(peer) + channel.signal(peer)
    ]
    channel.wait(op, signals, may_sleep=True)
    return transfers, perf_counter_ns() - start


def _send(channel: PointToPoint, op: str, peer: int, data: np.ndarray) -> Transfer:
    start = perf_counter_ns()
    channel.wait(op, channel.expect_signal(peer) + channel.signal(peer), may_sleep=True)
    done = channel.expect_signal(peer)
    go = perf_counter_ns()
    channel.wait(op, channel.send(peer, data) + done)
    return Transfer(peer, True, len(data), go - start, perf_counter_ns() - go)


def _receive(channel: PointToPoint, op: str, peer: int, buffer: np.ndarray) -> Transfer:
    start = perf_counter_ns()
    payload = channel.receive(peer, buffer)
    channel.wait(op, channel.expect_signal(peer), may_sleep=True)
    go = perf_counter_ns()
    channel.wait(op, channel.signal(peer) + payload)
    end = perf_counter_ns()
    channel.wait(op, channel.signal(peer))
    return Transfer(peer, False, len(buffer), go - start, end - go)
