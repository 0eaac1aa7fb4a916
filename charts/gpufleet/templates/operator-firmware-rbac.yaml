{{- if .Values.operator.enabled }}
{{- $labels := include "gpufleet.labels" "operator" }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufleet-operator-firmware
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [gpufleet.dev], resources: [gpufirmwareupdates], verbs: [list, watch, patch]}
  - {apiGroups: [gpufleet.dev], resources: [gpufirmwareupdates/status], verbs: [update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufleet-operator-firmware
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufleet-operator-firmware}
subjects:
  - {kind: ServiceAccount, name: gpufleet-operator, namespace: {{ .Release.Namespace }}}
{{- if include "gpufleet.mayDisrupt" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpufleet-operator-firmware
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [delete]}
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpufleet-operator-firmware
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpufleet-operator-firmware}
subjects:
  - {kind: ServiceAccount, name: gpufleet-operator, namespace: {{ .Release.Namespace }}}
{{- end }}
{{- end }}
