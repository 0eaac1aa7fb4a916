{{- if (.Values.agent).enabled }}
# RBAC cannot say "only in its own namespaces" or "only this label".
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpufleet-agent
  labels: {{- include "gpufleet.labels" "agent" | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [namespaces, persistentvolumes], operations: [CREATE, DELETE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
      - {apiGroups: [rbac.authorization.k8s.io], apiVersions: [v1], resources: [rolebindings], operations: [CREATE]}
  matchConditions:
    - name: from-the-agent
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:gpufleet-agent"
  variables:
    - name: workloads
      expression: {{ .Values.agent.config.workloadNamespace | default "gpufleet-workloads" | quote | squote }}
    - name: kind
      expression: request.resource.resource
    - name: target
      expression: 'dyn(request.operation == "DELETE" ? oldObject : object)'
    - name: labels
      expression: variables.target.metadata.?labels.orValue({})
  validations:
    - expression: >-
        !(variables.kind in ["namespaces", "persistentvolumes"]) ||
        variables.labels[?"gpufleet.dev/agent"].orValue("") == variables.workloads
      message: the agent may create and delete only its own namespaces and volumes
    - expression: >-
        variables.kind != "namespaces" || (request.operation == "CREATE" ?
          variables.labels[?"pod-security.kubernetes.io/enforce"].orValue("") == "baseline" :
          variables.target.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == "WorkloadRequest"))
      message: the agent's namespaces enforce the baseline level, and it may delete only those of instances
    - expression: >-
        variables.kind != "rolebindings" || request.namespace == variables.workloads ||
        namespaceObject.metadata.?labels[?"gpufleet.dev/agent"].orValue("") == variables.workloads
      message: the agent may bind roles only in its own namespaces
    - expression: >-
        variables.kind != "nodes" || (
          variables.target.spec == dyn(oldObject).spec &&
          variables.target.metadata.?annotations.orValue({}) == dyn(oldObject).metadata.?annotations.orValue({}) &&
          variables.target.metadata.?ownerReferences.orValue([]) == dyn(oldObject).metadata.?ownerReferences.orValue([]) &&
          dyn(oldObject).metadata.?labels.orValue({}).all(key,
            key in variables.labels && variables.labels[key] == dyn(oldObject).metadata.labels[key]) &&
          variables.labels.all(key,
            key == "nvca.nvcf.nvidia.io/instance-type" || key in dyn(oldObject).metadata.?labels.orValue({})))
      message: the agent may only add the instance-type label to a node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpufleet-agent
  labels: {{- include "gpufleet.labels" "agent" | nindent 4 }}
spec:
  policyName: gpufleet-agent
  validationActions: [Deny]
{{- end }}
