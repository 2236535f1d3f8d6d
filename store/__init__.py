"""History in SQL, on SQLite or PostgreSQL.

`database.Database` opens one cluster's part of a database. `ingest` writes to it, driven by
`recorder`, and `retention` prunes it. The rest answers questions: `history` (reconciles), `records`
(whole recordings), `events`, `versions` (objects as they were), `why`, `quota`, `summary` and `gaps`.

    with Database.open(url) as database, database.read(timeout=2) as tx:
        page = history.page(tx, HistoryFilter(controllers=("widgets",)), limit=50)

Everything but the recorder is synchronous; a `Database` may be shared between threads.
"""
