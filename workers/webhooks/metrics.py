"""The Prometheus metrics of webhooks."""

from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from decklog.data.streams.records import Outcome

_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10)


class WebhookMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        names = ("controller", "webhook")
        self._reviews = Counter(
            "decklog_reviews", "Admission reviews", [*names, "outcome"], registry=registry
        )
        self._seconds = Histogram(
            "decklog_review_seconds", "Time in a handler", names, buckets=_BUCKETS, registry=registry
        )
        self.conversions = Counter(
            "decklog_conversions", "Objects given to conversions", ["crd", "outcome"], registry=registry
        )
        self.refusals = Counter(
            "decklog_webhook_refusals", "Requests that reached no handler", ["code"], registry=registry
        )
        self.unrecorded = Gauge(
            "decklog_reviews_unrecorded", "Reviews for whose records there was no room", registry=registry
        )
        self.expiry = Gauge(
            "decklog_webhook_certificate_expiry_timestamp_seconds",
            "When the certificate that is served expires",
            registry=registry,
        )

    def count(self, controller: str, webhook: str, outcome: Outcome, durations: Sequence[float]) -> None:
        self._reviews.labels(controller, webhook, outcome.value).inc(len(durations))
        histogram = self._seconds.labels(controller, webhook)
        for seconds in durations:
            histogram.observe(seconds)
