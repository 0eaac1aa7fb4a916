# Resets any faulty GPU without asking. A reboot waits for `gpufleet approve`.
apiVersion: gpufleet.dev/v1alpha1
kind: GPURecoveryPlan
metadata:
  name: default
spec:
  ladder:
    - {action: reset, attempts: 2}
    - {action: reboot}
  approvals:
    - id: resets
      standing: true
      actions: [reset]
