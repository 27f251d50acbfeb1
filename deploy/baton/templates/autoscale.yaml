{{- $name := include "baton.name" . }}
{{- range $model := .Values.models }}
{{- $made := include "baton.model" (list $ $model) | fromJson }}
{{- with $made.scaling }}
{{- $part := list $ (printf "%s-autoscale" $model.name) }}
{{- /* The pool label of its metrics. The served name may not be a valid label value. */}}
{{- $label := printf "%s-%s" $model.name (printf "%s/%s" $.Release.Namespace $name | sha256sum | trunc 8) }}
{{- $settings := dict "pool_label" $label "autoscale_model" $made.servedName "min_prefill" .minPrefill "min_decode" .minDecode "autoscale_window" .windowSeconds "dry_run" .dryRun }}
{{- with .ttftMs }}{{ $_ := set $settings "ttft_ms" . }}{{ end }}
{{- with .itlMs }}{{ $_ := set $settings "itl_ms" . }}{{ end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "baton.selector" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "baton.selector" $part | nindent 8 }}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8001"}  # The scaler needs these metrics.
    spec:
      {{- include "baton.pod" (list $ $.Values.frontend) | nindent 6 }}
      containers:
        - name: autoscale
          {{- include "baton.container" (list $ "" .resources) | nindent 10 }}
          args:
            - autoscale
            - --url=http://{{ $name }}-admin:8000
            {{- include "baton.flags" $settings | indent 12 }}
          env:
            {{- include "baton.env" (list $ dict (list "admin-key")) | indent 12 }}
          ports: [{name: http, containerPort: 8001}]
          startupProbe: {httpGet: {path: /metrics, port: http}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /metrics, port: http}, timeoutSeconds: 5}
{{- $pool := printf "%s-decode" $model.name }}
{{- $target := dict "apiVersion" "apps/v1" "kind" "Deployment" "name" (printf "%s-%s" $name $pool) }}
{{- $behavior := dict "scaleDown" (dict "stabilizationWindowSeconds" .scaleDownSeconds "policies" (list (dict "type" "Pods" "value" 1 "periodSeconds" 60))) }}
{{- if eq .scaler "hpa" }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "baton.metadata" (list $ $pool) | nindent 2 }}
spec:
  scaleTargetRef: {{ toJson $target }}
  minReplicas: {{ add .minPrefill .minDecode }}
  maxReplicas: {{ .maxWorkers }}
  behavior: {{ toJson $behavior }}
  metrics:
    - type: External
      external:
        metric:
          name: baton_autoscale_wanted_workers
          selector: {matchLabels: {pool: {{ $label }}}}
        target: {type: AverageValue, averageValue: "1"}
{{- else if eq .scaler "keda" }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "baton.metadata" (list $ $pool) | nindent 2 }}
spec:
  scaleTargetRef: {{ toJson $target }}
  minReplicaCount: {{ add .minPrefill .minDecode }}
  maxReplicaCount: {{ .maxWorkers }}
  advanced: {horizontalPodAutoscalerConfig: {behavior: {{ toJson $behavior }}}}
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ .prometheusUrl | quote }}
        query: max(baton_autoscale_wanted_workers{pool="{{ $label }}"})
        threshold: "1"
        ignoreNullValues: "false"  # A missing value must keep the current size, and not count as 0.
{{- end }}
{{- end }}
{{- end }}
