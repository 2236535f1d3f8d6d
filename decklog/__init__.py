"""Kubernetes controllers in Python, with every reconcile recorded and replayable."""
