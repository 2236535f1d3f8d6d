{{/* What all parts share. Each template takes (list $ PART). */}}

{{- define "decklog.name" -}}
{{- printf "%s-%s" (first .).Release.Name (last .) -}}
{{- end }}

{{- define "decklog.selector" -}}
app.kubernetes.io/name: decklog
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "decklog.metadata" -}}
name: {{ include "decklog.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "decklog.selector" . | nindent 2 }}
{{- end }}

{{/* Takes a value. Its text: --set makes a boolean of `true`, and toString would make 1e+06 of a million. */}}
{{- define "decklog.text" -}}
{{- ternary (toString .) (toJson .) (kindIs "string" .) -}}
{{- end }}

{{/* Takes a map of labels or annotations. */}}
{{- define "decklog.texts" -}}
{{- range $name, $value := . }}
{{ quote $name }}: {{ include "decklog.text" $value | quote }}
{{- end }}
{{- end }}

{{/* The pod template. A part is given only the credentials that it uses. */}}
{{- define "decklog.pod" -}}
{{- $ := first . }}
{{- $part := last . }}
{{- $own := get $.Values $part }}
{{- $serves := ne $part "migration" }}
{{- $kubernetes := has $part (list "watcher" "worker") }}
{{- $webhooks := and (eq $part "worker") $.Values.webhooks.manifests (include "decklog.name" (list $ "webhooks")) }}
{{- $repository := required "set image.repository to where you pushed the image" $.Values.image.repository }}
{{- $image := printf "%s:%v" $repository ($.Values.image.tag | default $.Chart.AppVersion) }}

{{- $args := list "db" "upgrade" }}
{{- $env := dict "DECKLOG_CLUSTER" $.Values.cluster "DECKLOG_LOG_LEVEL" $.Values.logLevel }}
{{- $keys := dict }}
{{- $mounts := dict }}
{{- if eq $part "audit" }}
  {{- $args = list "audit-log" "serve" "--audit-host=all" "--audit-port=8443" "--host=all" "--port=8080" }}
  {{- $_ := set $mounts "audit-tls" (required "set audit.tlsSecret to the Secret with the webhook's certificate" $own.tlsSecret) }}
  {{- $_ := set $env "DECKLOG_AUDIT_CERT" "/etc/decklog/audit-tls/tls.crt" }}
  {{- $_ := set $env "DECKLOG_AUDIT_KEY" "/etc/decklog/audit-tls/tls.key" }}
{{- else if $serves }}
  {{- $args = list $part "--host=all" "--port=8080" }}
  {{- $_ := set $keys "DECKLOG_NATS_URL" "nats-url" }}
  {{- $_ := set $env "DECKLOG_STREAM_MEGABYTES" (int $.Values.nats.streamMegabytes) }}
  {{- with $.Values.nats.caSecret }}
    {{- $_ := set $mounts "nats-ca" . }}
    {{- $_ := set $env "DECKLOG_NATS_CA" "/etc/decklog/nats-ca/ca.crt" }}
  {{- end }}
  {{- with $.Values.nats.clientCertSecret }}
    {{- $_ := set $mounts "nats-client" . }}
    {{- $_ := set $env "DECKLOG_NATS_CERT" "/etc/decklog/nats-client/tls.crt" }}
    {{- $_ := set $env "DECKLOG_NATS_KEY" "/etc/decklog/nats-client/tls.key" }}
  {{- end }}
  {{- with $.Values.nats.credsSecret }}
    {{- $_ := set $mounts "nats-creds" . }}
    {{- $_ := set $env "DECKLOG_NATS_CREDS" "/etc/decklog/nats-creds/nats.creds" }}
  {{- end }}
{{- end }}
{{- if $kubernetes }}
  {{- $_ := set $env "DECKLOG_WATCH_NAMESPACE" (join "," $.Values.watchNamespaces) }}
{{- else }}
  {{- $_ := set $keys "DECKLOG_DATABASE_URL" "database-url" }}
  {{- with $.Values.database.caSecret }}
    {{- $_ := set $mounts "database-ca" . }}
    {{- $_ := set $env "PGSSLMODE" "verify-full" }}
    {{- $_ := set $env "PGSSLROOTCERT" "/etc/decklog/database-ca/ca.crt" }}
  {{- end }}
{{- end }}
{{- if eq $part "watcher" }}
  {{- range $own.kinds }}{{ $args = append $args (print "--kind=" .) }}{{ end }}
{{- else if eq $part "worker" }}
  {{- range $.Values.controllers }}{{ $args = append $args (print "--controller=" .) }}{{ end }}
  {{- if $own.shadow }}{{ $args = append $args "--shadow" }}{{ end }}
  {{- $env = merge $env $.Values.settings }}
  {{- if $webhooks }}
    {{- $args = append $args (printf "--webhooks=%s/%s" $.Release.Namespace $webhooks) }}
    {{- with $.Values.webhooks.certSecret }}
      {{- $_ := set $mounts "webhooks" . }}
      {{- $args = append $args "--webhook-certs=/etc/decklog/webhooks" }}
    {{- end }}
    {{- with $.Values.webhooks.clientCaSecret }}
      {{- $_ := set $mounts "webhooks-client-ca" . }}
      {{- $args = append $args "--webhook-client-ca=/etc/decklog/webhooks-client-ca/ca.crt" }}
    {{- end }}
    {{- with $.Values.webhooks.callers }}{{ $args = append $args (print "--webhook-callers=" .) }}{{ end }}
  {{- end }}
{{- else if eq $part "recorder" }}
  {{- /* YAML reads `off` as false. */}}
  {{- $_ := set $env "DECKLOG_RETENTION_AGE" ($own.retention.age | default "off") }}
  {{- $_ := set $env "DECKLOG_RETENTION_SIZE" ($own.retention.size | default "off") }}
{{- else if eq $part "console" }}
  {{- $args = append $args "--metrics-port=9090" }}
  {{- $service := include "decklog.name" . }}
  {{- $qualified := printf "%s.%s" $service $.Release.Namespace }}
  {{- $hosts := list $service $qualified (print $qualified ".svc") (print $qualified ".svc.cluster.local") }}
  {{- $_ := set $env "DECKLOG_CONSOLE_HOSTS" (concat $hosts $own.hosts | join ",") }}
  {{- $_ := set $keys "DECKLOG_CONSOLE_TOKEN" "console-token" }}
{{- end -}}

metadata:
  labels: {{- include "decklog.selector" . | nindent 4 }}
    {{- range $name, $_ := include "decklog.selector" . | fromYaml }}
      {{- if hasKey ($own.podLabels | default dict) $name }}
        {{- fail (printf "the chart selects pods by %s: take it out of %s.podLabels" $name $part) }}
      {{- end }}
    {{- end }}
    {{- with $webhooks }}
    decklog/webhooks: {{ quote . }}
    {{- end }}
    {{- with $own.podLabels }}
    {{- include "decklog.texts" . | trim | nindent 4 }}
    {{- end }}
  {{- with $own.podAnnotations }}
  annotations: {{- include "decklog.texts" . | trim | nindent 4 }}
  {{- end }}
spec:
  serviceAccountName: {{ include "decklog.name" . }}
  {{- /* The server copies the name to this alias and back. Unless Helm knows both, a rollback removes neither. */}}
  serviceAccount: {{ include "decklog.name" . }}
  automountServiceAccountToken: {{ $kubernetes }}
  # A Service called decklog-nats would otherwise set DECKLOG_NATS_* variables.
  enableServiceLinks: false
  securityContext: {{- toYaml $.Values.podSecurityContext | nindent 4 }}
  {{- with $.Values.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- with pick $own "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- if $serves }}
  # A worker takes up to 20 s to finish its reconciles and store their records.
  terminationGracePeriodSeconds: {{ ternary 30 15 (eq $part "worker") }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels: {{- include "decklog.selector" . | nindent 10 }}
  {{- else }}
  restartPolicy: OnFailure
  initContainers:
    # Longer than the grace period of the old recorders, which the same upgrade stops.
    - name: let-recorders-stop
      command: [sleep, "20"]
      {{- include "decklog.container" (list $ $image $own) | nindent 6 }}
  {{- end }}
  containers:
    - name: {{ $part }}
      args: {{ toJson $args }}
      {{- include "decklog.container" (list $ $image $own) | nindent 6 }}
      env:
        {{- range $name, $value := $env }}
        - name: {{ quote $name }}
          {{- /* Kubernetes would expand $(NAME). */}}
          value: {{ include "decklog.text" $value | replace "$" "$$" | quote }}
        {{- end }}
        {{- range $name, $key := $keys }}
        - name: {{ $name }}
          valueFrom:
            secretKeyRef: {name: {{ quote $.Values.secret }}, key: {{ $key }}}
        {{- end }}
        {{- if eq $part "audit" }}
        - name: DECKLOG_AUDIT_TOKEN
          valueFrom:
            secretKeyRef: {name: {{ quote $own.tokenSecret }}, key: token}
        {{- end }}
        {{- with $own.env }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- if $serves }}
      ports:
        {{- if eq $part "console" }}
        # The Service leads only to the first. Probes and Prometheus use the second.
        - {name: console, containerPort: 8080}
        - {name: http, containerPort: 9090}
        {{- else }}
        - {name: http, containerPort: 8080}
        {{- end }}
        {{- if $webhooks }}
        - {name: webhooks, containerPort: 9443}
        {{- end }}
        {{- if eq $part "audit" }}
        - {name: audit, containerPort: 8443}
        {{- end }}
      startupProbe:
        httpGet: {path: /healthz, port: http}
        periodSeconds: 2
        failureThreshold: 60
      # Fails only when the event loop is blocked. An outage of NATS or SQL needs no restart.
      livenessProbe:
        httpGet: {path: /healthz, port: http}
        timeoutSeconds: 5
        failureThreshold: 6
      readinessProbe:
        {{- if $webhooks }}
        # The Service must lead to a worker whenever it answers webhooks, which it does without NATS too.
        httpGet: {path: /readyz, port: webhooks, scheme: HTTPS}
        {{- else }}
        httpGet: {path: /readyz, port: http}
        {{- end }}
        periodSeconds: 5
        timeoutSeconds: 5
      {{- end }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- with $own.volumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
        {{- range $name, $_ := $mounts }}
        - {name: {{ $name }}, mountPath: /etc/decklog/{{ $name }}, readOnly: true}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- with $own.volumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
    {{- range $name, $secret := $mounts }}
    - name: {{ $name }}
      secret:
        secretName: {{ quote $secret }}
        {{- if hasSuffix "-ca" $name }}
        # The Secret may hold the server's private key too.
        items: [{key: ca.crt, path: ca.crt}]
        {{- end }}
    {{- end }}
{{- end }}

{{/* Takes (list $ IMAGE VALUES-OF-THE-PART). */}}
{{- define "decklog.container" -}}
image: {{ index . 1 | quote }}
imagePullPolicy: {{ (first .).Values.image.pullPolicy }}
resources: {{- toYaml (last .).resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
