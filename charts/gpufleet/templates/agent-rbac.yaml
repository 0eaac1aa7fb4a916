{{- if (.Values.agent).enabled }}
{{- $config := .Values.agent.config }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpufleet-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gpufleet.labels" "agent" | nindent 4 }}
---
# agent-policy.yaml narrows its writes to nodes, namespaces, bindings and volumes.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufleet-agent
  labels: {{- include "gpufleet.labels" "agent" | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices, resourceclaims], verbs: [list, watch]}
  - {apiGroups: [gpufleet.dev], resources: [gpunodes, nodeholds], verbs: [list, watch]}
  - {apiGroups: [gpufleet.dev], resources: [workloadrequests], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [gpufleet.dev], resources: [workloadrequests/status], verbs: [update]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [rolebindings], verbs: [get, create]}
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [gpufleet-agent-workloads, gpufleet-agent-credentials]
    verbs: [bind]
  - {nonResourceURLs: [/version, /openid/v1/jwks], verbs: [get]}
  {{- if $config.modelCache }}
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get, list, create, delete]}
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufleet-agent
  labels: {{- include "gpufleet.labels" "agent" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufleet-agent}
subjects:
  - {kind: ServiceAccount, name: gpufleet-agent, namespace: {{ .Release.Namespace }}}
---
# The agent binds this to itself in the workload namespace, and in each namespace that it creates.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufleet-agent-workloads
  labels: {{- include "gpufleet.labels" "agent" | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, create, update, patch, delete]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get, list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [configmaps, services, serviceaccounts, limitranges, resourcequotas], verbs: [get, create]}
  - {apiGroups: [apps], resources: [deployments, statefulsets], verbs: [get, create]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, list, watch, create, delete]}
  - {apiGroups: [batch], resources: [cronjobs], verbs: [list, create, update, delete]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list, create, update, delete]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [get, create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpufleet-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gpufleet.labels" "agent" | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpufleet-agent], verbs: [get, patch]}
  - {apiGroups: [""], resources: [configmaps], verbs: [list, watch]}
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [gpufleet-agent-mode, gpufleet-agent-checkpoints]
    verbs: [create, patch]
  {{- if $config.mirrorSecrets }}
  - {apiGroups: [""], resources: [secrets], verbs: [list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpufleet-agent
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gpufleet.labels" "agent" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpufleet-agent}
subjects:
  - {kind: ServiceAccount, name: gpufleet-agent, namespace: {{ .Release.Namespace }}}
{{- if $config.credentialHelper }}
---
# The agent binds this to the credential helper in the same namespaces.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufleet-agent-credentials
  labels: {{- include "gpufleet.labels" "agent" | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [get, list, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufleet-credential-helper
  labels: {{- include "gpufleet.labels" "agent" | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [namespaces], verbs: [get, list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufleet-credential-helper
  labels: {{- include "gpufleet.labels" "agent" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufleet-credential-helper}
subjects:
  - kind: ServiceAccount
    name: gpufleet-credentials
    namespace: {{ $config.workloadNamespace | default "gpufleet-workloads" | quote }}
{{- end }}
{{- end }}
