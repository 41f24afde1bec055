# This RayJob stays suspended, so it has no pods. The CronJob runs copies of it.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardquant-template
spec:
  suspend: true
  entrypoint: python -m pipeline quantize --config /etc/shardquant/job.yaml
  preRunningDeadlineSeconds: 1800
  activeDeadlineSeconds: 21600
  backoffLimit: 0  # a failed gate would fail again, and the next run resumes after anything else
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 0
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext: &non-root
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: shardquant-cpu
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: "1", memory: 1Gi}
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
      secretName: shardquant-ray
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 60
      securityContext: *unprivileged
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        object-store-memory: "200000000"  # only descriptions of tasks pass through it
      template:
        spec:
          securityContext: *non-root
          containers:
            - name: head
              image: shardquant-cpu
              securityContext: *unprivileged
              envFrom:
                - configMapRef: {name: shardquant-environment}
                - secretRef: {name: shardquant-s3}
                - secretRef: {name: shardquant-hub}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
              resources:
                requests: {cpu: "2", memory: 8Gi, ephemeral-storage: 16Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: job, mountPath: /etc/shardquant, readOnly: true}
          volumes:
            - name: job
              configMap: {name: shardquant-job}
    workerGroupSpecs:
      # No worker exists until the job has work, and asks for SHARDQUANT_NODES.
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 64
        resources:
          cpu-node: "1"
        rayStartParams:
          object-store-memory: "200000000"
        template:
          spec:
            automountServiceAccountToken: false
            securityContext: *non-root
            containers:
              - name: worker
                image: shardquant-cpu
                securityContext: *unprivileged
                envFrom:
                  - configMapRef: {name: shardquant-environment}
                  - secretRef: {name: shardquant-s3}
                resources:
                  requests: {cpu: "16", memory: 32Gi, ephemeral-storage: 16Gi}
                  limits: {cpu: "16", memory: 32Gi}
