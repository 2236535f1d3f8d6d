"""Capsule's Tenant controller, ported from internal/controllers/tenant of projectcapsule/capsule.

docs/controllers/capsule-tenant.md lists the deliberate differences.
"""

from .declaration import controller
from .reconciler import reconcile

controller.reconciler(reconcile)

__all__ = ["controller"]
