"""A worker's stats as Prometheus metrics. It needs the extra `farcall[prometheus]`."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from farcall import rpc

_COUNTERS = {
    "calls": "Calls that have ended.",
    "errors": "Calls that have failed.",
    "bytes_sent": "Bytes of arguments or results that this worker has sent.",
    "bytes_received": "Bytes of arguments or results that this worker has received.",
    "seconds": "Time from the start of each call to its end, as this worker saw it.",
    "queue_seconds": "Time that served calls have waited before they ran.",
    "run_seconds": "Time that served calls have run.",
}
_GAUGES = {
    "queue_depth": "Calls that wait for a thread.",
    "pending_calls": "Calls that this worker has made, and that have not ended.",
    "threads": "Threads that serve calls.",
    "references": "Values that this worker owns.",
    "reference_bytes": "Bytes of the tensors in those values.",
}


class StatsCollector(Collector):
    """Gives `rpc.stats()` of this process to a registry. Outside a job it gives nothing.

    The metrics have the names of the stats after `farcall_`, such as `farcall_calls_total` and `farcall_queue_depth`.
    All have the label `worker`, and the counters also `peer`, `side` and `function`.
    """

    def collect(self) -> Iterator[Metric]:
        try:
            worker = rpc.get_worker_info().name
            stats = rpc.stats()
        except rpc.RpcError:
            return
        rows = [
            ([worker, peer, side, function], counts)
            for peer, sides in stats["peers"].items()
            for side, functions in sides.items()
            for function, counts in functions.items()
        ]
        for name, meaning in _COUNTERS.items():
            counter = CounterMetricFamily(f"farcall_{name}", meaning, labels=["worker", "peer", "side", "function"])
            for labels, counts in rows:
                if name in counts:
                    counter.add_metric(labels, counts[name])
            yield counter
        for name, meaning in _GAUGES.items():
            gauge = GaugeMetricFamily(f"farcall_{name}", meaning, labels=["worker"])
            gauge.add_metric([worker], stats[name])
            yield gauge
