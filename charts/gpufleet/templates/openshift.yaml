{{- /*
OpenShift admits a pod only under a SecurityContextConstraints that its account may use. Those named here are built in.
These roles grant nothing on other clusters. They are always made, so that `helm template` need not know the cluster.
*/}}
{{- $privileged := list }}
{{- $nonroot := list }}
{{- if .Values.node.enabled }}{{ $privileged = concat $privileged (list "gpufleet-node" "gpufleet-mps") }}{{ end }}
{{- if include "gpufleet.gateEnabled" . }}{{ $privileged = append $privileged "gpufleet-gate" }}{{ end }}
{{- if .Values.operator.enabled }}
{{- $nonroot = append $nonroot "gpufleet-operator" }}
{{- /* The Jobs of repairs and firmware updates. */}}
{{- if include "gpufleet.mayDisrupt" . }}{{ $privileged = append $privileged "default" }}{{ end }}
{{- end }}
{{- if (.Values.hub).enabled }}{{ $nonroot = append $nonroot "gpufleet-hub" }}{{ end }}
{{- if (.Values.agent).enabled }}{{ $nonroot = append $nonroot "gpufleet-agent" }}{{ end }}
{{- if (.Values.dashboard).enabled }}{{ $nonroot = append $nonroot "gpufleet-dashboard" }}{{ end }}
{{- range $name, $_ := (.Values.offload).sites }}{{ $nonroot = append $nonroot (printf "gpufleet-offload-%s" $name) }}{{ end }}
{{- range $scc, $accounts := dict "privileged" $privileged "nonroot-v2" $nonroot }}
{{- if $accounts }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpufleet-scc-{{ $scc }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "gpufleet.labels" "openshift" | nindent 4 }}
rules:
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [{{ $scc }}], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpufleet-scc-{{ $scc }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "gpufleet.labels" "openshift" | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpufleet-scc-{{ $scc }}}
subjects:
  {{- range $accounts }}
  - {kind: ServiceAccount, name: {{ . }}, namespace: {{ $.Release.Namespace }}}
  {{- end }}
{{- end }}
{{- end }}
