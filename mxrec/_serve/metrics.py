"""What the server tells Prometheus."""

import time
from collections.abc import Iterator
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from mxrec._serve.following import Follower
from mxrec._serve.model import Model

_BUCKETS = 0.0005, 0.001, 0.002, 0.004, 0.008, 0.016, 0.032, 0.064, 0.125, 0.25, 0.5, 1, 2, 4


class Metrics:
    def __init__(self, model: Model, follower: Follower | None) -> None:
        self._model, self._follower = model, follower
        self.latency = prometheus_client.Histogram(
            "mxrec_request_seconds",
            "From a request's last byte to its answer, with its time in the queue.",
            ["signature", "protocol"],
            buckets=_BUCKETS,
        )
        self.failures = prometheus_client.Counter(
            "mxrec_failed_requests", "Requests that got an error, by whose fault it was.", ["fault"]
        )
        prometheus_client.REGISTRY.register(self)

    def collect(self) -> Iterator[Any]:
        model, follower = self._model, self._follower
        if follower is not None:
            yield GaugeMetricFamily(
                "mxrec_following",
                "1 if the newest checkpoint is the one that is served, and otherwise 0.",
                model.is_ready and follower.problem is None,
            )
            yield CounterMetricFamily(
                "mxrec_checkpoints_passed_over",
                "Checkpoints that were damaged, not finite or of another model.",
                follower.passed_over,
            )
        if not model.is_ready:
            return
        if model.step is not None:
            yield GaugeMetricFamily("mxrec_step", "The training step that is served.", model.step)
        age = time.time() - model.saved_at
        yield GaugeMetricFamily("mxrec_step_age_seconds", "The time since it was saved.", age)
        keys, share, ids, unknown = families = (
            GaugeMetricFamily("mxrec_table_keys", "Keys that have a row.", labels=["table"]),
            GaugeMetricFamily(
                "mxrec_table_unknown_share", "Unknown ids among all so far.", labels=["table"]
            ),
            CounterMetricFamily("mxrec_table_ids", "Ids looked up.", labels=["table"]),
            CounterMetricFamily("mxrec_table_unknown_ids", "Ids with no row.", labels=["table"]),
        )
        for table in model.table_counts():
            keys.add_metric([table.name], table.keys)
            share.add_metric([table.name], table.unknown_ids / max(table.ids, 1))
            ids.add_metric([table.name], table.ids)
            unknown.add_metric([table.name], table.unknown_ids)
        yield from families
