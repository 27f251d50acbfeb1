{{- /* One small etcd and one NATS. Neither holds anything that workers do not bring again. */}}
{{- $servers := dict }}
{{- if not .Values.etcd.endpoints }}
{{- $args := list "--data-dir=/tmp/etcd" "--listen-client-urls=http://0.0.0.0:2379" (printf "--advertise-client-urls=http://%s-etcd:2379" (include "baton.name" .)) "--auto-compaction-retention=1h" "--logger=zap" "--log-level=error" }}
{{- $_ := set $servers "etcd" (dict "command" (prepend $args "etcd") "port" 2379 "check" (dict "path" "/health" "port" 2379)) }}
{{- end }}
{{- if not .Values.nats.servers }}
{{- $_ := set $servers "nats" (dict "command" (list "nats-server" "--http_port=8222") "port" 4222 "check" (dict "path" "/healthz" "port" 8222)) }}
{{- end }}
{{- range $name, $server := $servers }}
{{- $part := list $ $name }}
{{- $own := get $.Values $name }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}  # Two at once would each have half of the cluster.
  selector:
    matchLabels:
      {{- include "baton.selector" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "baton.selector" $part | nindent 8 }}
    spec:
      {{- include "baton.pod" (list $ $.Values.frontend) | nindent 6 }}
      containers:
        - name: {{ $name }}
          {{- include "baton.container" (list $ $own.image $own.resources) | nindent 10 }}
          command: {{ toJson $server.command }}
          ports: [{name: client, containerPort: {{ $server.port }}}]
          readinessProbe: {httpGet: {{ toJson $server.check }}, periodSeconds: 2, timeoutSeconds: 5}
          livenessProbe: {httpGet: {{ toJson $server.check }}, timeoutSeconds: 5, failureThreshold: 6}
          volumeMounts: [{name: tmp, mountPath: /tmp}]
      volumes: [{name: tmp, emptyDir: {}}]
---
{{ include "baton.service" (append $part $server.port) }}
{{- end }}
