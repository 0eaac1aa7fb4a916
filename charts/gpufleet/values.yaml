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

deviceClasses:
  enabled: true
  # Lets pods ask for nvidia.com/gpu and the like, where the cluster has the DRAExtendedResource feature.
  extendedResources: true

node:
  enabled: true
  # Who hands out the GPUs of a node that has no gpufleet.dev/allocator label: gpufleet, vendor or pool.
  defaultAllocator: gpufleet
  # Overrides for the fault catalogue, such as {xid: {13: reset}}.
  faultCatalogue: {}
  pollSeconds: 10
  vendorTimeoutSeconds: 30
  # Paths on the host.
  hostRoot: /
  kubeletDir: /var/lib/kubelet
  cdiDir: /run/cdi
  stateDir: /var/lib/gpufleet
  env: []
  nodeSelector: {}
  # A tainted node still needs its GPUs watched and its claims unprepared.
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 10m, memory: 128Mi}
    limits: {cpu: "1", memory: 512Mi}

operator:
  enabled: true
  # One leads, and the others stand by.
  replicas: 1
  # Whether RBAC lets it taint nodes, evict pods and run action Jobs: true, false, or auto to follow policy.mode.
  allowDisruption: auto
  leaseSeconds: 15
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
  breaker:
    enabled: true
    maxFaultyNodes: 20%
    windowSeconds: 300
