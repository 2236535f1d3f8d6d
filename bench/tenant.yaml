# Every Tenant of the capsule workload, but for its name.
apiVersion: capsule.clastix.io/v1beta2
kind: Tenant
spec:
  owners:
    - {kind: Group, name: developers, clusterRoles: [admin, capsule-namespace-deleter]}
  additionalRoleBindings:
    - clusterRoleName: view
      subjects: [{apiGroup: rbac.authorization.k8s.io, kind: Group, name: auditors}]
  nodeSelector: {pool: shared}
  namespaceOptions:
    additionalMetadata:
      labels: {tier: standard}
    additionalMetadataList:
      - annotations: {example.com/home: "{{ tenant.name }}/{{ namespace }}"}
  limitRanges:
    items:
      - limits: [{type: Container, default: {cpu: 500m, memory: 512Mi}}]
  networkPolicies:
    items:
      - podSelector: {}
        policyTypes: [Ingress]
        ingress: [{from: [{podSelector: {}}]}]
  resourceQuotas:
    scope: Tenant
    items:
      # Below 1,000, where a canonical quantity is a plain number.
      - hard: {pods: "900", requests.cpu: "800"}
