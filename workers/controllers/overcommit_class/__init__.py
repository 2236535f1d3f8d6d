"""Runs one pod-mutating webhook for each OvercommitClass.

A port of internal/controller/overcommitclass in InditexTech/k8s-overcommit-operator.
"""

from .reconciler import controller

__all__ = ["controller"]
