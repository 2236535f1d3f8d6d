"""The messages of the NATS streams.

`events` has those of EVENTS and is the place to start. `records` has those of HISTORY, with `quota` for the
quota state that a record may carry. `members` has those of LEASES, `settlements` those of SETTLED,
`wakes` those of WAKES, and `claims` those of CLAIMS. `lists` and `admissions` have more parts of a record.

These types are a stored format: streams, databases and recordings hold what earlier releases wrote. Add a
field only at the end and with a default, and never rename or remove one.
"""
