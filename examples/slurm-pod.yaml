# A pod that runs as a Slurm job with one GPU. Try it after `gpufleet lab up --with slurm`.
apiVersion: v1
kind: Pod
metadata:
  name: slurm-pod
  annotations:
    slurm-job.vk.io/flags: --time=10
spec:
  restartPolicy: Never
  nodeSelector:
    kubernetes.io/hostname: slurm
  tolerations:
    - {key: virtual-node.interlink/no-schedule, operator: Exists}
  containers:
    - name: main
      image: busybox
      command: [sh, -c, 'echo "Slurm job $SLURM_JOB_ID has GPU $CUDA_VISIBLE_DEVICES"']
      resources:
        limits: {cpu: 1, memory: 256Mi, nvidia.com/gpu: 1}
