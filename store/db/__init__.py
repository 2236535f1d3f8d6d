"""What writing and reading history both need.

Start with `schema`, which has the tables, and `database`, which connects and begins a `transaction`.
`postgres` finds the server that takes writes. `contents` stores object versions by digest, through `packs`
and `compression`. `positions` says how far each stream is stored. `identity` keeps two clusters from sharing
one name, and `errors` has the store's errors.

`audit` has the tables for the API server's audit log, and `copying` moves history from SQLite to PostgreSQL.
`time_limit` ends queries that take too long, and `walking` narrows a query to one object's events.
"""
