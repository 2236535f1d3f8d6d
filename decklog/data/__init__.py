"""Plain data and the pure functions on it. Nothing here does I/O.

The structs in `events`, `records` and `quota` are stored in streams and exports. Add a field only
at the end and with a default, and never rename or remove one.
"""
