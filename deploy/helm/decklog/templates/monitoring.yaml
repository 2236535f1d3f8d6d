{{- if .Values.monitoring.enabled }}
{{- $metadata := dict "name" .Release.Name "namespace" .Release.Namespace "labels" .Values.monitoring.labels }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: decklog, app.kubernetes.io/instance: {{ quote .Release.Name }}}
  podMetricsEndpoints:
    - port: http
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  {{- /* The Operator names the job after the PodMonitor. */}}
  {{- $job := printf "job=\"%s/%s\"" .Release.Namespace .Release.Name }}
  {{- .Files.Get "alerts.yaml" | replace "job=\"decklog\"" $job | fromYaml | toYaml | nindent 2 }}
{{- end }}
