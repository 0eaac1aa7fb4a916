# NVIDIA's driver, toolkit and metrics on every node with an NVIDIA GPU. gpufleet hands out the GPUs.
apiVersion: gpufleet.dev/v1alpha1
kind: GPUStack
metadata:
  name: nvidia
spec:
  nvidia:
    driver:
      version: 595.91.07
