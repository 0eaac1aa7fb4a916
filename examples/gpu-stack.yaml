# NVIDIA's driver, toolkit and exporter on every node that has an NVIDIA GPU. gpufleet hands out the GPUs.
# To upgrade, change the version: one node goes first, then a quarter of them at a time, within the FleetPolicy's budget.
apiVersion: gpufleet.dev/v1alpha1
kind: GPUStack
metadata:
  name: nvidia
spec:
  nvidia:
    driver:
      version: 595.91.07
  upgrade:
    waitForJobs:
      podSelector: workload=training
      timeoutSeconds: 21600
