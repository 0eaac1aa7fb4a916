# The recording rules that `gpufleet report` and the dashboard read. They need the scrape configuration in
# docs/tasks/monitor.md.
groups:
  - name: gpufleet-report
    # Any interval works. A rule uses the results of those above it, so keep them in one group and in this order.
    interval: 1m
    rules:
      # The GPUs that each pod has, by whether they are busy or idle. A share counts as its fraction.
      - record: gpufleet:pod_gpus:state
        expr: |
          sum by (node, model, namespace, pod, state) (
            max by (node, uuid, namespace, pod) (gpufleet_gpu_share)
            * on (node, uuid) group_left (model, state) topk by (node, uuid) (1, gpufleet_gpu_activity)
            unless on (node, uuid) gpufleet_gpu_out_of_service{usable="false"}
          )
          and on (node, model) gpufleet_owned_gpus
      # Each node's GPUs by state, and all of them under the state "owned". What the other states leave is unknown.
      - record: gpufleet:node_gpus:state
        expr: |
          (
            label_replace(max by (node, model) (gpufleet_owned_gpus), "state", "owned", "", "")
            or sum by (node, model, state) (gpufleet:pod_gpus:state{state!="unknown"})
            or sum by (node, model, state) (
              max by (node, model, uuid, state) (gpufleet_gpu_out_of_service{usable="true"})
              - on (node, uuid) group_left ()
              sum by (node, uuid) (max by (node, uuid, namespace, pod) (gpufleet_gpu_share))
              or max by (node, model, uuid, state) (gpufleet_gpu_out_of_service)
            )
            or label_replace(
              sum by (node, model) (
                (
                  max by (node, model, uuid) (gpufleet_gpu_activity)
                  - on (node, uuid) group_left ()
                  sum by (node, uuid) (max by (node, uuid, namespace, pod) (gpufleet_gpu_share))
                  or max by (node, model, uuid) (gpufleet_gpu_activity)
                )
                unless on (node, uuid) gpufleet_gpu_out_of_service
              ),
              "state", "free", "", ""
            )
          ) > 0
          and on (node, model) gpufleet_owned_gpus
      # When each pod's GPU became idle. The rule carries its own last result on, so a gap in the samples starts it anew.
      - record: gpufleet:gpu_idle_since:timestamp_seconds
        expr: |
          (
            max by (node, uuid, namespace, pod) (gpufleet:gpu_idle_since:timestamp_seconds)
            or max by (node, uuid, namespace, pod) (gpufleet_gpu_share) * 0 + time()
          )
          and on (node, uuid, namespace, pod) gpufleet_gpu_share
          and on (node, uuid) gpufleet_gpu_activity{state="idle"}
          unless on (node, uuid) last_over_time(gpufleet_gpu_activity{state!="idle"}[90s])
          unless on (node, uuid) gpufleet_gpu_out_of_service{usable="false"}
      # Its samples say when the rules ran and the operator answered, even while the fleet has no GPU.
      - record: gpufleet:gpus:owned
        expr: max(gpufleet_fleet_gpus)
