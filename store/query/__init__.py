"""Answers questions about history. Start with `history` and `events`, on which most of the others build.

- Reconciles: `history` lists them, `records` loads them whole, `report` and `writes` describe one, and
  `summary` adds them up.
- Objects: `objects` finds them by name, `events` lists their changes, `versions` shows them as they were, and
  `diff` compares two versions.
- Both together: `timeline` tells one object's story, and `why` follows a change back to its cause.
- `quota` has the tenants' shared quotas, and `gaps` says where history is incomplete.
- When no index serves a filter, `spans` says where to look, and `searching` keeps a page within its time.
"""
