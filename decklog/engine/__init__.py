"""What lies between a reconciler's context and the world.

| Module | Holds |
|---|---|
| `backend` | The few calls that a back end must answer. There is one for live work, shadow mode and replay. |
| `journal` | The record of those calls, as one reconcile makes them |
| `decoded` | The objects of long lists, kept for the next read |
| `simulation` | Made-up answers to writes that are not sent |
| `versions` | Which version of an object a write must find on the server |
| `absences` | The check that an object which a selector hides was not taken for absent |
| `emitting` | The Event of a `ctx.emit` |
| `literals` | Which of the values that a reconciler puts in a Secret are masked |
| `secret_fields` | The masks for credentials in other kinds |
| `ensuring`, `desired_secret` | The requests of one `ensure`, as `decklog.apply` decides them |
"""
