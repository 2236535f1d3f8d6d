# decklog run --controller gardener-required-runtime
#
# The Garden has only the fields that the controller reads, so it needs stand-in CRDs:
# decklog manifests --controller gardener-required-runtime --stand-ins
apiVersion: operator.gardener.cloud/v1alpha1
kind: Garden
metadata:
  name: garden
spec:
  dns:
    providers:
      - name: primary
        type: example-dns
  virtualCluster:
    etcd:
      main:
        backup:
          provider: example
---
# Required for kinds [BackupBucket BackupEntry DNSRecord].
apiVersion: operator.gardener.cloud/v1alpha1
kind: Extension
metadata:
  name: provider-example
spec:
  resources:
    - {kind: BackupBucket, type: example}
    - {kind: BackupEntry, type: example}
    - {kind: DNSRecord, type: example-dns}
    - {kind: Worker, type: example}
---
# Not required, until the Garden lists it under spec.extensions.
apiVersion: operator.gardener.cloud/v1alpha1
kind: Extension
metadata:
  name: audit-example
spec:
  resources:
    - {kind: Extension, type: audit}
