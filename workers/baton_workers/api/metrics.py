"""Request latencies as one worker sees them. Each leg of a request counts on its own worker."""

from prometheus_client import Counter, Histogram

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1, 2.5, 5, 10, 20, 40, 80, 160, 320, 640)

FIRST_TOKEN = Histogram(
    "baton:time_to_first_token_seconds", "From a leg's arrival to its first token", buckets=_SECONDS
)
BETWEEN_TOKENS = Histogram("baton:inter_token_latency_seconds", "Between a leg's later tokens", buckets=_SECONDS)
WHOLE_LEG = Histogram("baton:e2e_request_latency_seconds", "From a leg's arrival to its last token", buckets=_SECONDS)
FINISHED = Counter("baton:request_success", "Choices that ended on this worker", ["finished_reason"])
