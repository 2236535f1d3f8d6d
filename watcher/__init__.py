"""The watcher: it lists and watches the API server, and publishes to EVENTS."""
