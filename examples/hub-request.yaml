# For the hub, not for kubectl: gpufleet run -f examples/hub-request.yaml --wait
kind: task
name: hello
count: 2
needs:
  gpu: H100
  gpus: 1
image: busybox
args: [sh, -c, echo "$GREETING from $INSTANCE_ID"]
env:
  GREETING: hello
maxRuntimeSeconds: 600
