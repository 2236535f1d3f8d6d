"""The watcher: it lists and watches the API server, and publishes what it sees to EVENTS.

Start with `feed`, which follows one kind and makes batches of its changes. It asks the API server through
`source`, keeps its watches going with `watch`, and says through `progress` whether it is moving. `silence`
decides when a silent watch is checked.

`publisher` appends the batches to the stream in order, and `room` drops the oldest when the stream is full.
`watcher` runs a feed for each kind that a worker wants, while it holds the lease that makes it the only
active watcher. `timing` has the intervals, and `metrics` the Prometheus metrics.

Three modules decide what is published: `sieve` applies a feed's filter, `annotations` chooses those of
Secrets, and `sparse` marks the feeds that history need not keep whole. `gathering` decides when events wait
to share a message.
"""
