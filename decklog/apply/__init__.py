"""What `Context.ensure` decides: from a desired object and a live one to the write that is needed, if any.

Read the modules in this order.

| Module | Answers |
|---|---|
| `ownership` | May this controller change the object at all? |
| `plan` | How do the two objects differ, and which patch removes the differences? It has a worked example. |
| `converging` | Which differences are the server's own doing, and did the write reach its aim? |
| `refusals` | When the server refuses the patch, what is in the way? |

The rest serve those: `options` holds the paths that `ensure` was given, `lists` pairs list entries,
`differences` names places, `clues` judges a difference by its looks, and `patches` makes merge patches. Who
set each field is read by `decklog.data.managed_fields`. Nothing here sends a request; `server` is the
protocol for asking.
"""
