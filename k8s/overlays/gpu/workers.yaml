# The GPU group starts as a copy of the base's group, so it has the same secrets and restrictions.
- op: copy
  from: /spec/rayClusterSpec/workerGroupSpecs/0
  path: /spec/rayClusterSpec/workerGroupSpecs/1
- op: replace
  path: /spec/rayClusterSpec/workerGroupSpecs/1/groupName
  value: gpu
- op: replace
  path: /spec/rayClusterSpec/workerGroupSpecs/1/resources
  value: {gpu-node: "1"}
- op: replace
  path: /spec/rayClusterSpec/workerGroupSpecs/1/template/spec/containers/0/image
  value: shardquant-gpu
- op: replace
  path: /spec/rayClusterSpec/workerGroupSpecs/1/template/spec/containers/0/resources
  value:
    requests: {cpu: "8", memory: 64Gi, ephemeral-storage: 64Gi, nvidia.com/gpu: "1"}
    limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
- op: add
  path: /spec/rayClusterSpec/workerGroupSpecs/1/template/spec/tolerations
  value:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# The base's group becomes the Xeons. Node Feature Discovery sets these labels; without it, any node will do.
- op: replace
  path: /spec/rayClusterSpec/workerGroupSpecs/0/groupName
  value: xeon
- op: replace
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/containers/0/resources
  value:
    requests: {cpu: "32", memory: 128Gi, ephemeral-storage: 64Gi}
    limits: {cpu: "32", memory: 128Gi}
- op: add
  path: /spec/rayClusterSpec/workerGroupSpecs/0/template/spec/affinity
  value:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          preference:
            matchExpressions:
              - {key: feature.node.kubernetes.io/cpu-model.vendor_id, operator: In, values: [Intel]}
              - {key: feature.node.kubernetes.io/cpu-cpuid.AVX512VNNI, operator: In, values: ["true"]}
