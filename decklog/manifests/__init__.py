"""What a cluster needs before a controller can run: CRDs from models, and RBAC from declarations."""

from decklog.manifests.definitions import crd, is_custom
from decklog.manifests.roles import rbac

__all__ = ["crd", "is_custom", "rbac"]
