# amdgpu, built and loaded by KMM, with AMD's labeller and exporter. gpufleet hands out the GPUs.
apiVersion: gpufleet.dev/v1alpha1
kind: GPUStack
metadata:
  name: amd
spec:
  amd:
    driver:
      version: 30.20.1
      image: registry.example.com/drivers/amdgpu
      imagePullSecret: driver-registry
    metricsExporter:
      serviceMonitor:
        endpoint: {interval: 30s}
