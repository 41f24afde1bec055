# For a 70B model: shardquant plan MODEL --fleet nodes=2,cores=8,memory=64GiB,gpus=1,gpu-gflops=40000,gflops=60 \
#                                       --fleet nodes=2,cores=32,memory=128GiB,gflops=60
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shardquant
resources:
  - ../../base
images:
  - {name: shardquant-cpu, newName: registry.example.com/shardquant, newTag: cpu}
  - {name: shardquant-gpu, newName: registry.example.com/shardquant, newTag: gpu}
configMapGenerator:
  - name: shardquant-environment
    behavior: merge
    literals:
      - SHARDQUANT_NODES=gpu-node=2,cpu-node=2
patches:
  - path: workers.yaml
    target: {kind: RayJob}
