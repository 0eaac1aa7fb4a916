{{- $dashboard := .Values.dashboard | default dict }}
{{- if $dashboard.enabled }}
{{- $labels := include "gpufleet.labels" "dashboard" }}
{{- $prometheus := $dashboard.prometheus | default dict }}
{{- $proxy := $dashboard.proxy | default dict }}
{{- $pagePort := 8471 }}
{{- $probePort := 8472 }}
{{- if not (and $proxy.image $proxy.ports) }}
{{- fail "dashboard.enabled needs dashboard.proxy, a container with an image and a port that signs people in. The page has no sign-in of its own. See docs/tasks/share-the-dashboard.md" }}
{{- end }}
{{- $proxyPort := int (first $proxy.ports).containerPort }}
{{- if has $proxyPort (list $pagePort $probePort) }}
{{- fail (printf "dashboard.proxy must listen on a port of its own, as the dashboard has %d and %d" $pagePort $probePort) }}
{{- end }}
{{- $url := required "dashboard.enabled needs dashboard.url, the address that people open" $dashboard.url }}
{{- include "gpufleet.refuseClearText" (list . "dashboard.url" $url) }}
{{- if $prometheus.tokenSecret }}
{{- include "gpufleet.refuseClearText" (list . "dashboard.prometheus.url" $prometheus.url) }}
{{- end }}
{{- $confined := dict "runAsNonRoot" true "runAsUser" 65532 "allowPrivilegeEscalation" false "readOnlyRootFilesystem" true "capabilities" (dict "drop" (list "ALL")) "seccompProfile" (dict "type" "RuntimeDefault") }}
{{- $resources := dict "requests" (dict "cpu" "10m" "memory" "32Mi") "limits" (dict "cpu" "1" "memory" "256Mi") }}
{{- $container := dict "name" "proxy" "securityContext" $confined "resources" $resources }}
{{- range $field, $value := $proxy }}{{ $_ := set $container $field $value }}{{ end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpufleet-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- $labels | nindent 8 }}
    spec:
      serviceAccountName: gpufleet-dashboard
      # The proxy faces the network, so only the dashboard's container gets the token.
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ merge (dict) ($dashboard.nodeSelector | default dict) (dict "kubernetes.io/os" "linux") | toJson }}
      tolerations: {{ append ($dashboard.tolerations | default list) (dict "key" "gpufleet.dev/held" "operator" "Exists") | toJson }}
      enableServiceLinks: false
      containers:
        - name: dashboard
          image: {{ include "gpufleet.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - dashboard
            - --port={{ $pagePort }}
            - --probes=$(POD_IP):{{ $probePort }}
            - {{ printf "--behind-proxy=%s" $url | quote }}
            {{- with $dashboard.clusterName }}
            - {{ printf "--name=%s" (replace "$" "$$" .) | quote }}
            {{- end }}
            {{- with $prometheus.url }}
            - {{ printf "--prometheus=%s" . | quote }}
            {{- if $prometheus.tokenSecret }}
            - --prometheus-token-file=/etc/gpufleet-prometheus/token/token
            {{- end }}
            {{- if $prometheus.caConfigMap }}
            - --prometheus-ca-file=/etc/gpufleet-prometheus/ca/ca.crt
            {{- end }}
            {{- range $label, $value := $prometheus.match }}
            - {{ printf "--match=%s=%s" $label (replace "$" "$$" $value) | quote }}
            {{- end }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            {{- include "gpufleet.clearTextEnv" . | nindent 12 }}
          # The port opens once the fleet has been read.
          startupProbe:
            httpGet: {path: /healthz, port: {{ $probePort }}}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: {{ $probePort }}}
            periodSeconds: 20
            timeoutSeconds: 10
          resources: {{ toJson $dashboard.resources }}
          securityContext: {{ toJson $confined }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: gpufleet-account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            {{- if $prometheus.tokenSecret }}
            - {name: prometheus-token, mountPath: /etc/gpufleet-prometheus/token, readOnly: true}
            {{- end }}
            {{- if $prometheus.caConfigMap }}
            - {name: prometheus-ca, mountPath: /etc/gpufleet-prometheus/ca, readOnly: true}
            {{- end }}
        - {{ toJson $container }}
      volumes:
        - name: gpufleet-account
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 3600}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
        {{- with $prometheus.tokenSecret }}
        - name: prometheus-token
          secret: {secretName: {{ quote . }}, items: [{key: token, path: token}]}
        {{- end }}
        {{- with $prometheus.caConfigMap }}
        - name: prometheus-ca
          {{- include "gpufleet.caVolume" . | nindent 10 }}
        {{- end }}
        {{- range $dashboard.volumes }}
        - {{ toJson . }}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: gpufleet-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $labels | nindent 4 }}
  ports:
    - {name: proxy, port: {{ $proxyPort }}}
{{- end }}
