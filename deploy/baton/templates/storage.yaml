{{- if not .Values.secrets.existingSecret }}
{{- $before := (lookup "v1" "Secret" .Release.Namespace (include "baton.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "baton.metadata" (list . "") | nindent 2 }}
data:
  {{- range list "cluster-secret" "admin-key" }}
  {{ . }}: {{ get $before . | default (randAlphaNum 48 | b64enc) }}
  {{- end }}
  {{- with .Values.secrets.apiKey }}
  api-key: {{ b64enc . }}
  {{- end }}
  {{- with .Values.secrets.hfToken }}
  hf-token: {{ b64enc . }}
  {{- end }}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "baton.metadata" (list . "policy") | nindent 2 }}
data:
  policy.toml: |
    [router]
    {{- range $key, $value := .Values.policy }}
    {{ $key }} = {{ toJson $value }}
    {{- end }}
{{- with .Values.modelVolume }}
{{- if .size }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "baton.metadata" (list $ "models") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [{{ .accessMode }}]
  resources: {requests: {storage: {{ .size | quote }}}}
  {{- with .storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
{{- end }}
{{- end }}
