{{- if .Values.operator.enabled }}
{{- $labels := include "gpufleet.labels" "operator" }}
{{- $manage := "[get, list, watch, create, update, patch, delete]" }}
{{- /*
A stack runs privileged pods and labels nodes, so its rights come and go with those to disrupt. Without them the
operator can only say so on each stack. It never gets `escalate` or `bind`: it holds what it grants to operands, and
this file is the most that it can give to anyone.
*/}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufleet-operator-stacks
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [gpufleet.dev], resources: [gpustacks], verbs: [list, watch]}
  - {apiGroups: [gpufleet.dev], resources: [gpustacks/status], verbs: [update]}
  {{- if include "gpufleet.mayDisrupt" . }}
  - {apiGroups: [gpufleet.dev], resources: [gpustacks], verbs: [patch]}
  # To remove the resource that a device plugin leaves behind.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles, clusterrolebindings], verbs: {{ $manage }}}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: {{ $manage }}}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: {{ $manage }}}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    verbs: {{ $manage }}
  - {apiGroups: [nfd.k8s-sigs.io], resources: [nodefeaturerules], verbs: {{ $manage }}}
  - {apiGroups: [kueue.x-k8s.io], resources: [resourceflavors, clusterqueues, localqueues], verbs: {{ $manage }}}
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], verbs: {{ $manage }}}
  - {apiGroups: [config.openshift.io], resources: [clusterversions, proxies], verbs: [get]}
  - {apiGroups: [image.openshift.io], resources: [imagestreams], resourceNames: [driver-toolkit], verbs: [get]}
  # To leave the nodes of the vendors' own operators alone.
  - {apiGroups: [nvidia.com], resources: [clusterpolicies, gpuclusters], verbs: [list]}
  - {apiGroups: [intel.com], resources: [clusterpolicies], verbs: [list]}
  - {apiGroups: [amd.com], resources: [deviceconfigs], verbs: [list]}
  # What operands are granted.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, update, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: {{ $manage }}}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [get, list, watch, create, update, delete]}
  - apiGroups: [resource.nvidia.com]
    resources: [computedomains, computedomains/status]
    verbs: [get, list, watch, update, patch]
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufleet-operator-stacks
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufleet-operator-stacks}
subjects:
  - {kind: ServiceAccount, name: gpufleet-operator, namespace: {{ .Release.Namespace }}}
{{- if include "gpufleet.mayDisrupt" . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpufleet-operator-stacks
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [namespaces], resourceNames: [{{ quote .Release.Namespace }}], verbs: [patch]}
  - {apiGroups: [""], resources: [pods, configmaps, serviceaccounts, services], verbs: {{ $manage }}}
  - {apiGroups: [apps], resources: [daemonsets, deployments], verbs: {{ $manage }}}
  - {apiGroups: [rbac.authorization.k8s.io], resources: [roles, rolebindings], verbs: {{ $manage }}}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: {{ $manage }}}
  - {apiGroups: [monitoring.coreos.com], resources: [servicemonitors, prometheusrules], verbs: {{ $manage }}}
  - {apiGroups: [kmm.sigs.x-k8s.io], resources: [modules], verbs: {{ $manage }}}
  - {apiGroups: [nfd.k8s-sigs.io], resources: [nodefeatures], verbs: {{ $manage }}}
  - {apiGroups: [resource.nvidia.com], resources: [computedomaincliques], verbs: {{ $manage }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpufleet-operator-stacks
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpufleet-operator-stacks}
subjects:
  - {kind: ServiceAccount, name: gpufleet-operator, namespace: {{ .Release.Namespace }}}
{{- end }}
{{- end }}
