# docs/deploy.md explains an installation.

image:
  repository: "" # Required: where you pushed the image that the Dockerfile builds.
  tag: "" # Default: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: [] # Names of Secrets.

# Required: what the workers run, each as --controller takes it.
controllers: []
# The controllers' settings, such as DECKLOG_KYMA_PURGE_TIMEOUT: 10m. Put secret ones in worker.env.
settings: {}
# For controllers of your own. Pass each with --set-file.
ownRbac:
  worker: "" # The output of `decklog manifests --rbac`.
  watcher: "" # The output of `decklog manifests --watcher`.
# For controllers that have webhooks. docs/webhooks.md has the commands.
webhooks:
  manifests: "" # With --set-file, the output of `decklog manifests --webhooks`.
  certSecret: "" # Your own tls.crt, tls.key and ca.crt. Without it, the workers make and renew a certificate.
  clientCaSecret: "" # ca.crt: also require a client certificate that this CA has signed.
  callers: "" # Take calls only from these networks, such as "10.0.0.0/28,10.0.1.5": those of the API server.

# What this cluster is called in NATS and SQL. Clusters that share either need different names.
cluster: default
# Watch namespaced kinds, and hold rights on them, only here. Empty means everywhere.
# Two releases may run the same controller only if these lists do not overlap.
watchNamespaces: []
logLevel: info

# An existing Secret with the keys nats-url, database-url and, for the console, console-token.
secret: decklog

# For a trial, the chart can bring one NATS server and one PostgreSQL, and make that Secret for them.
# They have no replica, no backup and no TLS. Their volumes and the Secret outlast the release.
trial:
  enabled: false
  nats: {image: "nats:2.15-alpine", storage: 5Gi}
  postgres: {image: "postgres:18-alpine", storage: 10Gi}

# Each of these *Secret values names an existing Secret.
nats:
  caSecret: "" # ca.crt: the CA that signed the server's certificate.
  clientCertSecret: "" # tls.crt and tls.key.
  credsSecret: "" # nats.creds.
  streamMegabytes: 1024 # For new streams.
database:
  caSecret: "" # ca.crt. Turns on sslmode=verify-full.

# Every part also takes env, volumes, volumeMounts, nodeSelector, tolerations, affinity and priorityClassName,
# as a pod spells them, and the maps podLabels, podAnnotations and serviceAccountAnnotations.
watcher:
  replicas: 2 # One works, and the others stand by.
  kinds: [] # Record every object of these, each as plural.group: deployments.apps, pods.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 512Mi}

worker:
  replicas: 3
  shadow: false # Record what would be written, and change nothing.
  # No CPU limit: a throttled worker misses its lease, and its keys move.
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}
  autoscaling:
    enabled: false # Needs decklog_backlog in the custom metrics API.
    minReplicas: 2
    maxReplicas: 10
    backlog: 100 # Waiting keys per worker to aim for.

recorder:
  replicas: 1 # The streams hold what arrives while it is away.
  retention:
    age: 14d
    size: 5GB
  resources:
    requests: {cpu: 100m, memory: 192Mi}
    limits: {memory: 1Gi}

console:
  replicas: 1 # 0 leaves it out.
  hosts: [] # Host names to accept beside localhost and the Service's, such as an Ingress's.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}

# Receives the API server's audit webhook, so that history names users. docs/audit-log.md has the steps.
audit:
  enabled: false
  replicas: 1
  tlsSecret: "" # tls.crt and tls.key, for the address at which the API server reaches the Service.
  tokenSecret: decklog-audit # Its key `token` is what the API server must send.
  service: {} # More of the Service's spec, such as a fixed clusterIP, or a type.
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 1Gi}

migration:
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 512Mi}

# On OpenShift, set the three ids to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}

# A PodMonitor and the alerts of alerts.yaml, for the Prometheus Operator.
monitoring:
  enabled: false
  labels: {} # What your Prometheus selects them by.
