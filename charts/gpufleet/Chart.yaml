apiVersion: v2
name: gpufleet
description: One control plane for every GPU that a Kubernetes team can reach
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.34.0-0"
