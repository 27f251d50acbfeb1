{{- $all := include "baton.selector" (list . "") | fromYaml }}
{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "baton.metadata" (list . "") | nindent 2 }}
spec:
  podSelector: {matchLabels: {{ toJson $all }}}
  policyTypes: [Ingress]
  ingress:
    # Any port is allowed, because KV transfers and ranks pick free ports.
    - from: [{podSelector: {matchLabels: {{ toJson $all }}}}]
    # Only frontends and autoscalers have a port of this name.
    - ports: [{port: http}]
      {{- with $policy.clients }}
      from: {{ concat . $policy.monitors | toJson }}
      {{- end }}
{{- end }}
{{- if .Values.prometheus.podMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "baton.metadata" (list . "") | nindent 2 }}
    {{- range $key, $value := .Values.prometheus.labels }}
    {{ $key | quote }}: {{ $value | quote }}
    {{- end }}
spec:
  selector: {matchLabels: {{ toJson $all }}}
  podMetricsEndpoints: [{port: http, path: /metrics, interval: 15s}]
{{- end }}
