# A pod that gets one GPU of any vendor, and prints which.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.gpufleet.dev
---
apiVersion: v1
kind: Pod
metadata:
  name: gpu-pod
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: one-gpu}
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "env | grep GPUFLEET_; trap exit TERM; sleep 3600 & wait"]
      resources:
        claims: [{name: gpu}]
