apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: shardquant
resources:
  - namespace.yaml
  - rbac.yaml
  - rayjob.yaml
  - cronjob.yaml
generatorOptions:
  disableNameSuffixHash: true  # kustomize does not follow names into a RayJob, and each run has new pods anyway
configMapGenerator:
  - name: shardquant-job
    files: [job.yaml]
  - name: shardquant-starter
    files: [start_run.py]
  - name: shardquant-environment
    literals:
      - SHARDQUANT_NODES=cpu-node=1
