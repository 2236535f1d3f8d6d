apiVersion: v2
name: decklog
description: Kubernetes controllers in Python, with every reconcile recorded and replayable
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
