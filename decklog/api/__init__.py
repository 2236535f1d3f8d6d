"""What an author of controllers touches. Authors import it from `decklog`.

Start with `controller`, which holds what a controller declares, and `context`, which is all that its
reconciler may call. `reconciling` runs a reconciler once and returns the record of it.

The context inherits its live calls from `client`, and leaves details to `desired`, `listing` and `status`.
`sync` and `bridge` give it to a plain reconciler. `declaring` and `webhooks` have what a controller declares.

Nothing here does I/O. That is left to a back end, which `decklog.engine` defines.
"""
