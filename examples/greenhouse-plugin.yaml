# A Plugin for the central cluster. Greenhouse would create the HelmChart and mark the definition Ready;
# without it, do the latter yourself:
#
#   kubectl -n acme patch plugindefinition dashboard --subresource=status --type=merge -p \
#     '{"status":{"statusConditions":{"conditions":[{"type":"Ready","status":"True","lastTransitionTime":"2026-01-01T00:00:00Z"}]}}}'
#   kubectl -n acme get helmrelease dashboard -o yaml
apiVersion: v1
kind: Namespace
metadata:
  name: acme
---
apiVersion: greenhouse.sap/v1alpha1
kind: Team
metadata:
  name: platform
  namespace: acme
  labels:
    greenhouse.sap/support-group: "true"
---
apiVersion: greenhouse.sap/v1alpha1
kind: PluginDefinition
metadata:
  name: dashboard
  namespace: acme
spec:
  version: 1.0.0
  helmChart: {name: dashboard, repository: "oci://registry.example.com/charts", version: 2.1.0}
  options:
    - {name: replicas, type: int, required: false, default: 2}
---
apiVersion: source.toolkit.fluxcd.io/v1
kind: HelmChart
metadata:
  name: dashboard-2.1.0
  namespace: acme
spec:
  chart: dashboard
  version: 2.1.0
  interval: 1h
  sourceRef: {kind: HelmRepository, name: example}
---
apiVersion: greenhouse.sap/v1alpha1
kind: Plugin
metadata:
  name: dashboard
  namespace: acme
  labels:
    greenhouse.sap/owned-by: platform
spec:
  pluginDefinitionRef: {kind: PluginDefinition, name: dashboard}
  releaseNamespace: acme
  optionValues:
    - name: ui.title
      value: Acme
    - name: ingress.host
      expression: dashboard.${global.greenhouse.baseDomain}
    - name: admin.password
      valueFrom:
        secret: {name: dashboard-admin, key: password}
