"""The authoring API, and the pass that records a reconcile. Users import it from `decklog`.

Nothing here does I/O: a `Backend` does, whether live, shadow or replay.
"""
