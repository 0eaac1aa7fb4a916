# Intel's DRA driver and XPU manager on the kernel's own driver, with the GPUs shared by two teams' queues.
apiVersion: gpufleet.dev/v1alpha1
kind: GPUStack
metadata:
  name: intel
spec:
  allocator: dra
  intel:
    xpuManager:
      health: {coreTemperatureThreshold: 90}
      serviceMonitor: true
    kueue:
      equalResources:
        - name: training
          localQueues: [{name: training, namespace: default}]
        - name: inference
          localQueues: [{name: inference, namespace: default}]
