# kyma-purge puts its finalizer on this Kyma. No Secret is labelled with its name, so once it is deleted
# and the timeout has passed, the controller takes its cluster for gone and lets it go.
apiVersion: operator.kyma-project.io/v1beta2
kind: Kyma
metadata:
  name: staging
  namespace: default
  labels:
    kyma-project.io/instance-id: staging-1
  annotations:
    skr-domain: staging.example.com
spec:
  channel: regular
