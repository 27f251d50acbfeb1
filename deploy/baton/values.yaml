# docs/guides/kubernetes.md explains these. No image is published, so build and push the Dockerfile's.
image:
  repository: baton
  tag: ""  # Empty: the chart's appVersion.
  pullPolicy: IfNotPresent
  pullSecrets: []

models:
  - name: smol  # For Kubernetes objects.
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    # servedName: what clients call it. Unset: `model`.
    # worker, prefill, decode: each takes the keys of `worker` below, and the later wins.
    # embed: the same, in their place, for an embedding model or a reranker. It inherits
    #   neither settings nor nodes.
    # autoscale: this model's own ttftMs, itlMs, minPrefill, minDecode and maxWorkers.

# The defaults of every pool.
worker:
  replicas: 1
  nodes: 1  # Pods that make up one worker.
  gpus: 0  # For each pod.
  gpuResource: nvidia.com/gpu
  rdmaResource: ""  # As a device plugin names it, such as rdma/hca_shared_devices_a.
  loadTimeoutSeconds: 1800  # To download and load the model.
  sharedMemory: 2Gi
  image: ""  # A whole name, where a pool needs another, as for GPUs.
  runtimeClassName: ""  # Such as nvidia, where that is not the default runtime of the nodes.
  groups: []  # Ids of the host's groups that own the devices, as video and render do for ROCm.
  settings: {}  # Keys of docs/settings.md, such as tensor_parallel_size.
  env: {}
  resources: {requests: {cpu: "1", memory: 2Gi}}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

frontend:
  replicas: 2
  service: {type: ClusterIP, port: 8000, annotations: {}}
  settings: {}
  resources: {requests: {cpu: 500m, memory: 512Mi}}
  nodeSelector: {}
  tolerations: []
  affinity: {}

router:
  enabled: true  # Without it, each frontend plans alone.
  resources: {requests: {cpu: 500m, memory: 512Mi}}

policy: {}  # The [router] table. A change takes effect without a restart.
drainSeconds: 30
env: {}  # For all of Baton's containers, such as OTEL_EXPORTER_OTLP_ENDPOINT.
clusterDomain: cluster.local

# Without a claim, each pod downloads its model to a volume of its own.
modelVolume:
  existingClaim: ""
  size: ""  # Makes a claim, which all workers share.
  storageClass: ""
  accessMode: ReadWriteMany

secrets:
  # One of your own, with cluster-secret and admin-key, and perhaps api-key, hf-token,
  # etcd-username, etcd-password and nats-server. Otherwise the first two are made at random.
  existingSecret: ""
  apiKey: ""
  hfToken: ""

etcd:
  endpoints: []  # Of an existing one. Empty: the chart runs its own.
  image: baton-etcd:0.1.0  # The Dockerfile's etcd target.
  resources: {requests: {cpu: 100m, memory: 128Mi}}

nats:
  servers: []  # Likewise. [secret] takes them from nats-server in the existing secret.
  image: nats:2.11.8-alpine
  resources: {requests: {cpu: 100m, memory: 64Mi}}

networkPolicy:
  enabled: true
  clients: []  # Peers that may call the API. Empty: any.
  monitors: []  # Peers that may read metrics, where `clients` is not empty.

prometheus:
  annotations: false  # prometheus.io/scrape
  podMonitor: false  # For the Prometheus operator.
  labels: {}  # Of the PodMonitor.

autoscale:
  enabled: false
  scaler: hpa  # Or keda. With none, roles switch and the number of workers stays.
  prometheusUrl: ""  # For keda.
  dryRun: false
  ttftMs: 0  # 0: five times the idle figure.
  itlMs: 0
  minPrefill: 1
  minDecode: 1
  maxWorkers: 8
  windowSeconds: 10
  scaleDownSeconds: 300
  resources: {requests: {cpu: 100m, memory: 128Mi}}
