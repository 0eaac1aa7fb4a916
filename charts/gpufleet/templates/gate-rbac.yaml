{{- if include "gpufleet.gateEnabled" . }}
{{- $labels := include "gpufleet.labels" "gate" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpufleet-gate
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufleet-gate
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  - {apiGroups: [gpufleet.dev], resources: [gpunodes, nodeholds], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufleet-gate
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufleet-gate}
subjects:
  - {kind: ServiceAccount, name: gpufleet-gate, namespace: {{ .Release.Namespace }}}
{{- end }}
