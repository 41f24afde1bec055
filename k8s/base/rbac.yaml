apiVersion: v1
kind: ServiceAccount
metadata:
  name: shardquant-starter
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: shardquant-starter
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [create]  # which Kubernetes cannot limit by name
  - apiGroups: [ray.io]
    resources: [rayjobs]
    resourceNames: [shardquant-template, shardquant-run]
    verbs: [get]
  - apiGroups: [ray.io]
    resources: [rayjobs]
    resourceNames: [shardquant-run]
    verbs: [delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: shardquant-starter
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: shardquant-starter
subjects:
  - kind: ServiceAccount
    name: shardquant-starter
