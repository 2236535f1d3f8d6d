# decklog run --controller overcommit-class
#
# Each class gets a webhook that refuses pods while it is not running, outside `excludedNamespaces`.
# Neither class is the default, so only pods that carry the label are affected.
apiVersion: v1
kind: Namespace
metadata:
  name: k8s-overcommit
---
apiVersion: overcommit.inditex.dev/v1alphav1
kind: Overcommit
metadata:
  name: cluster
spec:
  overcommitLabel: example.com/overcommit-class
---
apiVersion: overcommit.inditex.dev/v1alphav1
kind: OvercommitClass
metadata:
  name: standard
spec:
  cpuOvercommit: 0.5
  memoryOvercommit: 0.8
  excludedNamespaces: ^(kube-.*|k8s-overcommit)$
---
apiVersion: overcommit.inditex.dev/v1alphav1
kind: OvercommitClass
metadata:
  name: batch
spec:
  cpuOvercommit: 0.1
  memoryOvercommit: 0.5
  excludedNamespaces: ^(kube-.*|k8s-overcommit|shop-\d+)$
  labels:
    team: platform
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - key: dedicated
      operator: Equal
      value: platform
      effect: NoSchedule
