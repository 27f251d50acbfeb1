{{- if .Values.router.enabled }}
{{- $part := list . "router" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "baton.metadata" $part | nindent 2 }}
spec:
  replicas: 1  # While it is down, each frontend routes by itself.
  selector:
    matchLabels:
      {{- include "baton.selector" $part | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "baton.selector" $part | nindent 8 }}
    spec:
      {{- include "baton.pod" (list . .Values.frontend) | nindent 6 }}
      containers:
        - name: router
          {{- include "baton.container" (list . "" .Values.router.resources) | nindent 10 }}
          args: [router, --config=/etc/baton/policy.toml, --rpc-port=7000]
          env:
            {{- include "baton.clusterEnv" (list . dict list) | indent 12 }}
          ports: [{name: grpc, containerPort: 7000}]
          {{- include "baton.grpcProbes" 120 | nindent 10 }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- include "baton.credentialsMount" (list . "etcd") | nindent 12 }}
            - {name: policy, mountPath: /etc/baton, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- include "baton.credentialsVolume" (list . "etcd") | nindent 8 }}
        - {name: policy, configMap: {name: {{ include "baton.name" . }}-policy}}
---
{{ include "baton.service" (append $part 7000) }}
{{- end }}
