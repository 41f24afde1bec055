# For an 8B model: shardquant plan MODEL --fleet nodes=4,cores=16,memory=32GiB,gflops=60
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shardquant
resources:
  - ../../base
images:
  - {name: shardquant-cpu, newName: registry.example.com/shardquant, newTag: cpu}
configMapGenerator:
  - name: shardquant-environment
    behavior: merge
    literals:
      - SHARDQUANT_NODES=cpu-node=4
