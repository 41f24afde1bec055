apiVersion: batch/v1
kind: CronJob
metadata:
  name: shardquant
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 3600
  successfulJobsHistoryLimit: 3
  failedJobsHistoryLimit: 3
  jobTemplate:
    spec:
      activeDeadlineSeconds: 22500  # longer than the RayJob's, whose end it reports
      backoffLimit: 0
      podFailurePolicy:  # the run outlives an evicted starter, and the next one follows it
        rules:
          - action: Ignore
            onPodConditions:
              - {type: DisruptionTarget, status: "True"}
      template:
        spec:
          serviceAccountName: shardquant-starter
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: starter
              image: shardquant-cpu
              command: [python, /starter/start_run.py, /var/run/secrets/kubernetes.io/serviceaccount]
              resources:
                requests: {cpu: 10m, memory: 64Mi}
                limits: {cpu: 500m, memory: 128Mi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: starter, mountPath: /starter, readOnly: true}
          volumes:
            - name: starter
              configMap: {name: shardquant-starter}
