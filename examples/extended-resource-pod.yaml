# A pod written for NVIDIA's device plugin. It needs the cluster's DRAExtendedResource feature.
apiVersion: v1
kind: Pod
metadata:
  name: extended-resource-pod
spec:
  containers:
    - name: main
      image: busybox
      command: [sh, -c, "env | grep GPUFLEET_; trap exit TERM; sleep 3600 & wait"]
      resources:
        limits: {nvidia.com/gpu: 1}
