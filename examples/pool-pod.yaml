# A pod that uses an H100 of its zone's pool, on any node. See docs/pool.md.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: pooled-h100
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: h100.pool.gpufleet.dev, count: 1}
---
apiVersion: v1
kind: Pod
metadata:
  name: pooled
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: pooled-h100}
  containers:
    - name: main
      image: busybox
      command: [sleep, "3600"]
      resources:
        claims: [{name: gpu}]
