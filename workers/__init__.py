"""Workers: they follow EVENTS, share out keys through leases, and run reconcilers.

Start with `worker`, which connects the rest. An event enters the `cache`, `scheduling` decides which key runs
when, and a `backend` answers the reconcile's reads and writes.

`claims` keeps other installations away, `secrets` keeps Secret values from reconcilers, and `diagnostics` has
the metrics and warnings. `sources`, `webhooks` and `ledgers` serve what a controller declares beside its
reconciler. At the start, `loading` finds the controllers and `access` checks their rights. `hooks` is for
tests, and `controllers` has the bundled ones.
"""
