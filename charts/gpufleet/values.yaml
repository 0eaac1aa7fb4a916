image:
  # Where you pushed the image that the Containerfile builds. Required.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# debug, info, warning or error.
logLevel: info

# An OTLP/HTTP endpoint for traces, such as http://collector.monitoring:4318. Empty turns them off.
otlpEndpoint: ""

# Accepts http:// addresses that secrets are sent to, and runs the hub and the gates without TLS unless they have a
# tlsSecret. See docs/reference/security.md.
allowClearText: false

# A ResourceQuota for pods of the system-*-critical priority classes. GKE creates none of them without it.
criticalPodsQuota: true

deviceClasses:
  enabled: true
  # Whether gpufleet's classes serve nvidia.com/gpu and the like: true, false, or auto, which is true unless
  # node.defaultAllocator is vendor. Set it to true to move nodes one by one. It needs the DRAExtendedResource feature.
  extendedResources: auto

node:
  enabled: true
  # Who hands out the GPUs of a node that has no gpufleet.dev/allocator label: gpufleet, vendor or pool.
  # With vendor, gpufleet only watches.
  defaultAllocator: vendor
  # Overrides for the fault catalogue, such as {xid: {13: reset}}.
  faultCatalogue: {}
  pollSeconds: 10
  vendorTimeoutSeconds: 30
  # Paths on the host.
  hostRoot: /
  kubeletDir: /var/lib/kubelet
  cdiDir: /run/cdi
  stateDir: /var/lib/gpufleet
  # Where NVIDIA's driver and nvidia-ctk are on the host, if `gpufleet inspect` does not find them.
  nvidia:
    driverRoot: ""
    toolkitDir: ""
  env: []
  nodeSelector: {}
  # A tainted node still needs its GPUs watched and its claims unprepared.
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 10m, memory: 128Mi}
    limits: {cpu: "1", memory: 512Mi}
  # Of the pod gpufleet-mps, which runs on a node only while its claims use MPS. It has an MPS server for each claim.
  mpsResources:
    requests: {cpu: 10m, memory: 128Mi}
    limits: {cpu: "8", memory: 64Gi}

operator:
  enabled: true
  # One leads, and the others stand by.
  replicas: 1
  # Whether RBAC lets it taint nodes, evict pods, run Jobs and install stacks: true, false, or auto to follow policy.mode.
  allowDisruption: auto
  leaseSeconds: 15
  # The rights for the repair action replace-node. See docs/tasks/repair-dead-nodes.md.
  replaceNodes:
    # Whether it may delete Karpenter's NodeClaims.
    karpenter: false
    # The namespaces of this cluster in which it may delete Cluster API's Machines.
    clusterApiNamespaces: []
    # If the Machines are in a management cluster: a Secret whose key kubeconfig reaches it.
    managementSecret: ""
  env: []
  nodeSelector: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {cpu: "2", memory: 1Gi}

# The FleetPolicy named default. An upgrade never undoes `gpufleet freeze`.
policy:
  create: true
  # Observe or Enforce.
  mode: Observe
  # A count, or a share of GPU nodes.
  maxUnavailable: 10%
  # Budgets for each rack, zone or pool, and maintenance windows. See docs/tasks/limit-disruption.md.
  # Unless you set them here, an upgrade leaves those in the cluster as they are.
  # budgets: [{topologyKey: topology.kubernetes.io/zone, maxUnavailable: 5%}]
  # windows: [{priorities: [Rollout], schedule: "0 22 * * SAT", durationSeconds: 28800, timeZone: Europe/Berlin}]
  breaker:
    enabled: true
    maxFaultyNodes: 20%
    windowSeconds: 300
  # When a card or a node that keeps failing is kept out. See docs/tasks/return-hardware.md.
  # quarantine: {cardFailures: 4, nodeFailures: 5, windowSeconds: 2592000, maxNodes: 10%}
  # Pods of these kinds block a drain, unless they are allowed here or by the hold. See docs/concepts/holds.md.
  allowEviction:
    # No controller would create the pod again.
    unmanaged: false
    # The pod has an emptyDir volume, whose data is lost.
    emptyDir: false
    # The pod has Karpenter's do-not-disrupt annotation, or the cluster autoscaler's safe-to-evict: "false".
    doNotDisrupt: false
  # When running work has to leave a GPU. See docs/concepts/holds.md.
  jobs:
    # Evict the pods of a GPU that cannot work, without waiting for a repair.
    evictFromFailedGPUs: true
    # How long pods may stay on a faulty GPU that still works. Without it, they stay until they end.
    # degradedFinishSeconds: 3600
    # How long a rollout waits for a node's jobs to end.
    rolloutFinishSeconds: 0
    # The longest notice that a job can ask for, to save a checkpoint.
    maxNoticeSeconds: 900
  # Further resource names under which a device plugin gives pods GPUs, such as example.com/vgpu-*.
  gpuResources: []
  # For a cluster autoscaler whose flags you cannot set. See docs/tasks/platforms.md.
  autoscalerTaint: false

# GPUs that pods reach over the network. See docs/tasks/set-up-the-pool.md.
pool:
  # The hub's address as nodes reach it, or Thunder's. Empty turns the pool off.
  registry: ""
  # A Secret whose keys node, gate and operator each hold that process's token.
  tokenSecret: gpufleet-pool
  # A ConfigMap whose key ca.crt holds the registry's private CA. Default: that of this chart's hub.
  caConfigMap: ""
  # lupine or thunder.
  transport: lupine
  zoneLabel: topology.kubernetes.io/zone
  # Lets pods ask for pool.gpufleet.dev/h100 and the like, where the cluster has the DRAExtendedResource feature.
  extendedResources: true
  pollSeconds: 10
  # How long a lease outlives its claim or its node before the operator revokes it.
  orphanGraceSeconds: 300
  # Where the operator may read and write Secrets, for claims that ask for a guest Secret.
  guestNamespaces: []
  # What the driver mounts into pods. See docs/tasks/use-pooled-gpus.md.
  client:
    # Each is {name, url, sha256}, and arch (amd64 or arm64) if it is not for every node. Lupine needs libcuda.so.1.
    libraries: []
    # For Thunder. Without libraries, the pin of libthunder.so is read from this script, which is never run.
    installUrl: ""
    artifactBaseUrl: ""
    telemetryUrl: ""
    # For Thunder: which of the node's NVIDIA files pods get. none, driver, or full, which adds toolkitPath.
    hostFiles: driver
    toolkitPath: /usr/local/cuda
  # Serves the GPUs of nodes labelled gpufleet.dev/allocator=pool. See docs/tasks/serve-gpus.md.
  gate:
    enabled: true
    server:
      # Your Lupine server's image. Without it, the command is looked for in gpufleet's own.
      image: ""
      command: [/opt/lupine/bin/lupine_driver_server]
      # What is copied from the image for servers to see.
      paths: [/bin, /etc, /lib, /lib64, /opt, /usr/bin, /usr/lib, /usr/lib64]
      # More variables for it, such as {LUPINE_LOG_LEVEL: debug}.
      env: {}
      # Start it once, with no GPU, before any is offered.
      trial: true
    # On the host's network.
    port: 61000
    metricsPort: 61001
    # The address to listen on. Default: all.
    bind: ""
    # What clients connect to. Default: the label pool.gpufleet.dev/address, or else the node's own.
    address: ""
    # A Secret of type kubernetes.io/tls. Without it each gate issues its own certificate.
    tlsSecret: ""
    minDriverVersion: ""
    maxConnections: 1024
    # For pool.transport=thunder. The installer is run as root on each serving node.
    thunder: {installUrl: "", portRange: 61000-61199}
    env: []
    tolerations:
      - operator: Exists
    priorityClassName: system-node-critical
    # No limits: the servers share them, and one that ran out of memory would end all.
    resources:
      requests: {cpu: 500m, memory: 256Mi}

offload:
  # One virtual node for each Slurm or interLink site, by the node's name. See docs/tasks/run-pods-on-slurm.md. For example:
  #   slurm:
  #     namespaces: [training]   # only these may offload, as their Secrets leave the cluster
  #     secret: slurm-site       # mounted at /etc/gpufleet/site
  #     longLivedTokens: false   # true gives pods tokens for a year if the site cannot renew them
  #     config: {InterlinkURL: "https://login.example.org", InterlinkPort: "3000", VKTokenFile: token}
  sites: {}
  env: []
  nodeSelector: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {cpu: "2", memory: 512Mi}

# Keeps the pool's registry, and places functions and tasks on clusters. See docs/tasks/run-a-hub.md.
hub:
  enabled: false
  # false runs the pool's registry alone, with no NATS.
  dispatch: true
  # More than one needs databaseSecret and, for dispatch, nats.url.
  replicas: 1
  # A Secret of type kubernetes.io/tls. Without it the hub issues its own, and puts the CA in the ConfigMap
  # gpufleet-hub-ca.
  tlsSecret: ""
  # More names or addresses for that certificate, by which other clusters and users reach the hub.
  hosts: []
  # A Secret whose key `url` is postgresql://USER:PASSWORD@HOST/NAME. Without it, SQLite on the volume.
  # For a private CA, add the key ca.crt, and ?sslrootcert=/etc/gpufleet/database/ca.crt to the URL.
  databaseSecret: ""
  nats:
    # Your own NATS, and a Secret whose key `secret` it was configured from. Without them the hub runs one.
    url: ""
    secret: ""
    # Where agents reach NATS, if that is not the hub's own name and port 4222.
    advertise: ""
  storage: {size: 10Gi, className: ""}
  service: {type: ClusterIP, annotations: {}}
  env: []
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {cpu: "2", memory: 1Gi}

# Takes functions and tasks from a hub. See docs/tasks/connect-a-cluster.md.
agent:
  enabled: false
  # apiKey, oauth or projectedToken.
  signIn: apiKey
  # A Secret whose key `credential` holds the API key, or the OAuth client's secret.
  credentialSecret: gpufleet-agent
  # A Secret whose key `seed` holds an NKey seed, for an ICMS whose NATS takes that and not the agent's token.
  natsSeedSecret: ""
  # A ConfigMap whose key ca.crt holds a private CA, for the hub, its queues and chart repositories.
  caConfigMap: ""
  # The agent's settings. hubUrl and clusterId are required.
  config: {}
  env: []
  nodeSelector: {}
  tolerations: []
  priorityClassName: ""
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {cpu: "2", memory: 1Gi}

# The page of `gpufleet dashboard`, behind your own sign-in proxy. See docs/tasks/share-the-dashboard.md.
dashboard:
  enabled: false
  # The address that people open, such as https://gpus.example.com/fleet. Required.
  url: ""
  # Shown in the page's header.
  clusterName: ""
  # The container that signs people in, and forwards to http://127.0.0.1:8471. Required. The Service has its first port.
  proxy: {}
  # For the proxy's volumeMounts.
  volumes: []
  # Where the page learns of idle GPUs. It needs monitoring.report.
  prometheus:
    url: ""
    # A Secret whose key `token` holds a bearer token.
    tokenSecret: ""
    # A ConfigMap whose key ca.crt holds a private CA.
    caConfigMap: ""
    # Labels that choose this cluster in a store that has several.
    match: {}
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {cpu: "2", memory: 1Gi}

# Needs the Prometheus Operator's CRDs, but for the dashboard. See docs/tasks/monitor.md.
monitoring:
  # A PodMonitor for the node, operator, offload, agent and gate pods.
  podMonitor: false
  # A PrometheusRule.
  alerts: false
  # A PrometheusRule with the recording rules that `gpufleet report` and `gpufleet dashboard` read.
  report: false
  # A ConfigMap that Grafana's sidecar loads.
  dashboard: false
  # Added to all of these, for Prometheus and Grafana to select them by.
  labels: {}
  # Where your people read docs/troubleshooting/runbook.md. The alerts link to its headings.
  runbookUrl: ""
