# Flashes one canary, lets it take work for an hour, then goes on ten nodes at a time.
apiVersion: gpufleet.dev/v1alpha1
kind: GPUFirmwareUpdate
metadata:
  name: b580-gfx
spec:
  selector:
    deviceIds: ["0xe20b"]
    nodeLabels: {gpu-update: "true"}
  updater:
    image: registry.example/xpu-smi:1.3
  content:
    image: registry.example/b580-firmware:7
    files:
      - {name: gfx.bin, type: GFX, version: BMG__21.1137}
  pauseSeconds: 3600
  waveSize: 10
