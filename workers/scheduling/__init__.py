"""Which key runs when.

`triggers` turns a change into keys. They wait in `timed_queue`, which adds delays to the plain `queue`
with `alarms`. The `runner` takes out those that its `holdings` let start, and the `executor` carries out each
`reconcile`.

`leavers` looks after the primary objects that have left the controller's selector with its finalizer.
"""
