"""Strips the finalizers in a remote cluster whose Kyma has been terminating for too long.

A port of `internal/controller/purge` in kyma-project/lifecycle-manager. What it does cannot be undone:
read docs/controllers/kyma-purge.md before running it.
"""

from .reconciler import controller

__all__ = ["controller"]
