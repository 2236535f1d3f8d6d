"""Turns a Greenhouse Plugin into a Flux HelmRelease, and reports back on the Plugin.

A port of `internal/controller/plugin` in cloudoperators/greenhouse. The deliberate differences are
listed in docs/controllers/greenhouse-plugin.md.
"""

from .declaration import controller
from .reconciler import reconcile

controller.reconciler(reconcile)

__all__ = ["controller"]
