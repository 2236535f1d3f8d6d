"""A worker's copy of the cluster.

`following` reads EVENTS into the cache in `view`. The stream is always a little behind the API server, so
`own_writes` adds what the worker has written since. The private modules are its helpers. `refreshing`
waits until the cache has caught up with the server.

`staleness` knows whether the cache is still moving, and `shard` keeps only some namespaces in it.
"""
