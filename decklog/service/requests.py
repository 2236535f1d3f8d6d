"""The count of a process's requests to the API server."""

from collections.abc import Callable
from functools import cache

from prometheus_client import CollectorRegistry, Counter


def request_counter(registry: CollectorRegistry) -> Callable[[str, int], None]:
    """Registers the metric, and returns what a client's `on_answer` should call."""
    about = "Requests to the API server; code 0 is none"
    requests = Counter("decklog_api_requests_total", about, ["method", "code"], registry=registry)
    series = cache(requests.labels)  # Looking up labels is slow.
    return lambda method, code: series(method, code).inc()
