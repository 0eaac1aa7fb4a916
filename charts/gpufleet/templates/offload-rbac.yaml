{{- range $name, $site := (.Values.offload | default dict).sites }}
{{- $account := printf "gpufleet-offload-%s" $name }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" $account "namespace" $.Release.Namespace) | toJson }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "gpufleet.labels" "offload" | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $account }}
  labels: {{- include "gpufleet.labels" "offload" | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], resourceNames: [{{ quote $name }}], verbs: [list, watch, create, patch]}
  - {apiGroups: [""], resources: [nodes/status], resourceNames: [{{ quote $name }}], verbs: [patch]}
  # A pod of any namespace can be bound to the node, and must then be refused and let go.
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  # Its UID tells this cluster's jobs from those of another cluster at the same site.
  - {apiGroups: [""], resources: [namespaces], resourceNames: [kube-system], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [extension-apiserver-authentication], verbs: [get]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests], verbs: [create, get]}
  {{- if $site.approveCertificate }}
  - {apiGroups: [certificates.k8s.io], resources: [certificatesigningrequests/approval], verbs: [patch]}
  - apiGroups: [certificates.k8s.io]
    resources: [signers]
    resourceNames: [{{ $site.config.KubeletCSRSignerName | default "kubernetes.io/kubelet-serving" | quote }}]
    verbs: [approve]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $account }}
  labels: {{- include "gpufleet.labels" "offload" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $account }}}
subjects: {{ $subjects }}
{{- $roles := list (list $.Release.Namespace "leader") (list "kube-node-lease" "heartbeat") }}
{{- range $site.namespaces }}
{{- $roles = append $roles (list . "pods") }}
{{- end }}
{{- range $roles }}
{{- $purpose := last . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $account }}-{{ $purpose }}
  namespace: {{ first . | quote }}
  labels: {{- include "gpufleet.labels" "offload" | nindent 4 }}
rules:
  {{- if eq $purpose "leader" }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $account }}], verbs: [get, patch]}
  {{- else if eq $purpose "heartbeat" }}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ quote $name }}], verbs: [create, patch]}
  {{- else }}
  - {apiGroups: [""], resources: [configmaps, secrets], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts/token], verbs: [create]}
  # For the tolerations that keep a job through an outage.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $account }}-{{ $purpose }}
  namespace: {{ first . | quote }}
  labels: {{- include "gpufleet.labels" "offload" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $account }}-{{ $purpose }}}
subjects: {{ $subjects }}
{{- end }}
{{- end }}
