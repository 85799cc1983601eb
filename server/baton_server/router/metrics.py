"""The router's Prometheus metrics. Where vLLM has one of the same meaning, the name after the prefix is the same."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def seconds(name: str, text: str) -> Histogram:
            return Histogram(f"baton:{name}_seconds", text, buckets=SECONDS, registry=registry)

        def counter(name: str, text: str, **labels: tuple[str, ...]) -> Counter:
            made = Counter(f"baton:{name}", text, list(labels), registry=registry)
            for values in labels.values():
                for value in values:
                    made.labels(value)  # a rate needs the series to exist before its first event
            return made

        self.first_token = seconds("time_to_first_token", "From a streamed request's arrival to its first event")
        self.inter_token = seconds("inter_token_latency", "Between a stream's events")
        self.latency = seconds("e2e_request_latency", "From a request's arrival to the end of its answer")
        self.handoff = seconds("handoff", "From the prefill worker's reply to the decode worker's first event")
        self.requests = counter("router_requests", "Requests", outcome=("ok", "refused", "failed", "disconnected"))
        self.retries = counter("retries", "Legs that failed and were sent again", leg=("context", "generation"))
        self.resumes = counter("resumes", "Streams that went on after their worker failed")
        self.prefill_skipped = counter("prefill_skipped", "Requests whose prompt a decode worker already held")
        self.in_flight = Gauge("baton:router_requests_in_flight", "Requests being served", registry=registry)
        self.workers = Gauge("baton:workers_ready", "Workers that take requests", ["role"], registry=registry)
