{{- if (.Values.dashboard).enabled }}
{{- $labels := include "gpufleet.labels" "dashboard" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpufleet-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufleet-dashboard
  labels: {{- $labels | nindent 4 }}
rules:
  # The page follows these.
  - {apiGroups: [""], resources: [nodes, pods], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch]}
  - {apiGroups: [gpufleet.dev], resources: [gpunodes, nodeholds, gpuleases, gpustacks], verbs: [get, list, watch]}
  - apiGroups: [gpufleet.dev]
    resources: [fleetpolicies, gpurepairs, gpucheckruns, gpuhistories, gpufirmwareupdates]
    verbs: [list, watch]
  # `why` also reads these.
  - {apiGroups: [""], resources: [events], verbs: [list]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [get]}
  - {apiGroups: [gpufleet.dev], resources: [gpurecoveryplans], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufleet-dashboard
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufleet-dashboard}
subjects:
  - {kind: ServiceAccount, name: gpufleet-dashboard, namespace: {{ .Release.Namespace }}}
---
# A virtual node's Lease dates the figures of its Slurm site.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpufleet-dashboard
  namespace: kube-node-lease
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpufleet-dashboard
  namespace: kube-node-lease
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpufleet-dashboard}
subjects:
  - {kind: ServiceAccount, name: gpufleet-dashboard, namespace: {{ .Release.Namespace }}}
{{- end }}
