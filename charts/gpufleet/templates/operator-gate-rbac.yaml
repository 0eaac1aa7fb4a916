{{- if .Values.operator.enabled }}
{{- $labels := include "gpufleet.labels" "operator" }}
{{- /* Also with the pool off, as its leases and its gates' holds may outlast it. */}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufleet-operator-gates
  labels: {{- $labels | nindent 4 }}
rules:
  # To find the pods that use a held node's GPUs from elsewhere.
  - {apiGroups: [gpufleet.dev], resources: [gpuleases], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufleet-operator-gates
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufleet-operator-gates}
subjects:
  - {kind: ServiceAccount, name: gpufleet-operator, namespace: {{ .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpufleet-operator-gates
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [apps], resources: [controllerrevisions], verbs: [list, watch]}
  {{- if include "gpufleet.mayDisrupt" . }}
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpufleet-operator-gates
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpufleet-operator-gates}
subjects:
  - {kind: ServiceAccount, name: gpufleet-operator, namespace: {{ .Release.Namespace }}}
{{- end }}
