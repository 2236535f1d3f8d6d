"""What a cluster needs before a controller can run: CRDs from models, and RBAC from declarations.

Start with `definitions`, which makes a CRD with a schema from `schema`. `roles` makes the RBAC.

`webhooks` makes what the API server needs to call webhooks, and `workload` the pod of `--install`.
"""

from decklog.manifests.definitions import crd, is_custom
from decklog.manifests.roles import rbac

__all__ = ["crd", "is_custom", "rbac"]
