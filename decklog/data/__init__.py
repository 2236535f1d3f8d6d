"""Plain data and the pure functions on it. Nothing here does I/O.

Start with `objects`, which names kinds, objects and versions, and then `streams`, which has the messages that
the parts send each other.

- About objects: `table` holds those of one kind, `paths` names their fields, `redaction` takes the values out
  of Secrets, `nesting` cuts what is too deep, `builtin` knows Kubernetes' own kinds, and `documents` reads
  YAML as kubectl does. `answers` reads what a write was answered with, and `managed_fields` who set each
  field.
- About feeds: `filters` and `selectors` say which objects one has, and `secret_annotations` which annotations
  of a Secret it shows.
- About installations: `partitions` divides keys among workers, and `identity` tells one cluster from another.
"""
