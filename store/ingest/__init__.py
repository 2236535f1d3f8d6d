"""Makes SQL rows of what the NATS streams EVENTS and HISTORY carry.

A message waits in an `inbox` until the recorder gives it to `batches`, which is the place to start: it opens
the transaction and moves the stream's position. Within that transaction, `events` writes what came through
EVENTS and `history` what came through HISTORY. `tallies` keeps the totals of controllers and keys, and
`quota_sync` the tenants' quotas that records report.

A listing waits in `listings` for its end. `overlaps` and `crossings` deal with feeds that share objects or
have filters. Of a sparse feed, `choosing` picks the objects that mattered, and `tracking` knows which are
recorded already. `watching` notes which feeds run, and `kept` tells the workers what the database has.
"""
