{{- /*
Not a hook: before an upgrade the old recorders still run, and after it `--wait` would be waiting for new
ones, which need the migration. A Job cannot be changed, so its name changes with its pod.
*/}}
{{- $this := list $ "migration" }}
{{- $pod := include "decklog.pod" $this }}
apiVersion: batch/v1
kind: Job
metadata:
  name: {{ include "decklog.name" $this | trunc 54 | trimSuffix "-" }}-{{ sha256sum $pod | trunc 8 }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- include "decklog.selector" $this | nindent 4 }}
spec:
  backoffLimit: 20
  template: {{- $pod | nindent 4 }}
