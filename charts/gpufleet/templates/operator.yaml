{{- if .Values.operator.enabled }}
{{- $operator := .Values.operator }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpufleet-operator
  namespace: {{ .Release.Namespace }}
  labels: {{- include "gpufleet.labels" "operator" | nindent 4 }}
spec:
  replicas: {{ $operator.replicas }}
  selector:
    matchLabels: {{- include "gpufleet.labels" "operator" | nindent 6 }}
  template:
    metadata:
      labels: {{- include "gpufleet.labels" "operator" | nindent 8 }}
      annotations:
        # A change of rights restarts it, so that it learns of them at once.
        gpufleet.dev/may-disrupt: {{ include "gpufleet.mayDisrupt" . | default "false" | quote }}
    spec:
      serviceAccountName: gpufleet-operator
      priorityClassName: {{ quote $operator.priorityClassName }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ merge (dict) $operator.nodeSelector (dict "kubernetes.io/os" "linux") | toJson }}
      # Only the operator reopens a held node, so it must be able to run when every node is held.
      tolerations: {{ append $operator.tolerations (dict "key" "gpufleet.dev/held" "operator" "Exists") | toJson }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "gpufleet.labels" "operator" | nindent 14 }}
      enableServiceLinks: false
      containers:
        - name: operator
          image: {{ include "gpufleet.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - --namespace={{ .Release.Namespace }}
            - {{ printf "--action-image=%s" (include "gpufleet.image" .) | quote }}
            - {{ printf "--host-root=%s" .Values.node.hostRoot | quote }}
            {{- range .Values.image.pullSecrets }}
            - --image-pull-secret={{ .name }}
            {{- end }}
            - --lease-seconds={{ $operator.leaseSeconds }}
            {{- include "gpufleet.processArgs" . | nindent 12 }}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            {{- include "gpufleet.processEnv" . | nindent 12 }}
            {{- with $operator.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- include "gpufleet.processProbes" . | nindent 10 }}
          resources: {{ toJson $operator.resources }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
