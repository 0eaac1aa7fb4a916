# For a chart installed with policy.create=false and operator.allowDisruption=true.
apiVersion: gpufleet.dev/v1alpha1
kind: FleetPolicy
metadata:
  name: default
spec:
  mode: Enforce
  maxUnavailable: 5%
  breaker:
    maxFaultyNodes: 10%
    windowSeconds: 600
