apiVersion: v1
kind: Namespace
metadata:
  name: shardquant
  labels:
    pod-security.kubernetes.io/enforce: restricted
