"""The watcher's Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge


class WatcherMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.active = Gauge("decklog_watcher_active", "1 unless this watcher is a standby", registry=registry)
        self.events = Counter(
            "decklog_watch_events_total", "Watch events published", ["kind"], registry=registry
        )
        self.listings = Counter("decklog_listings_total", "Listings begun", ["kind"], registry=registry)
