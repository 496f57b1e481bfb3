# Needs KubeRay 1.5 or newer, the two images where the cluster can pull them, and a secret:
#   kubectl create secret generic ireefleet --from-literal=ray-token=… \
#     --from-literal=admin-token=… --from-literal=database=postgresql://…
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ireefleet
spec:
  rayVersion: "2.61.0"
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2  # Only it reads the labels in a request.
    idleTimeoutSeconds: 60
    env: &ray-environment
      - { name: RAY_USAGE_STATS_ENABLED, value: "0" }
      - { name: RAY_worker_niceness, value: "0" }
      # Ray would kill a node's agent, with all its tasks, when one of them takes much memory.
      - { name: RAY_memory_monitor_refresh_ms, value: "0" }
      - { name: RAY_AUTH_MODE, value: token }
      - name: RAY_AUTH_TOKEN
        valueFrom: { secretKeyRef: { name: ireefleet, key: ray-token } }
  headGroupSpec:
    rayStartParams: { num-cpus: "0" }
    template:
      spec:
        containers:
          - name: head
            image: ireefleet:cpu
            env: *ray-environment
            resources:
              limits: { cpu: "2", memory: 4Gi }
  workerGroupSpecs:
    - groupName: cpu
      replicas: 1
      minReplicas: 1
      maxReplicas: 20
      labels: { pool: cpu }
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: node
              image: ireefleet:cpu
              env: *ray-environment
              resources:
                limits: { cpu: "8", memory: 32Gi }
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 4
      labels: { pool: gpu }
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: node
              image: ireefleet:gpu
              env: *ray-environment
              resources:
                limits: { cpu: "8", memory: 32Gi, nvidia.com/gpu: "1" }
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ireefleet-home
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: { storage: 200Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ireefleet
spec:
  replicas: 1  # With IREEFLEET_ARTIFACTS=s3://… in place of the volume, a second one stands by.
  strategy: { type: Recreate }
  selector:
    matchLabels: { app: ireefleet }
  template:
    metadata:
      labels: { app: ireefleet }
    spec:
      terminationGracePeriodSeconds: 40
      shareProcessNamespace: true  # So that something reaps orphans.
      securityContext: { fsGroup: 1000 }
      containers:
        - name: server
          image: ireefleet:cpu
          # The Service is for the cluster alone. Publish it through an Ingress that ends TLS.
          command: [ireefleet, serve, --host, 0.0.0.0, --behind-tls-proxy, --ray, ireefleet-head-svc]
          ports: [{ containerPort: 8340 }]
          readinessProbe:
            httpGet: { path: /healthz, port: 8340 }
          env:
            - name: RAY_AUTH_TOKEN
              valueFrom: { secretKeyRef: { name: ireefleet, key: ray-token } }
            - name: IREEFLEET_ADMIN_TOKEN
              valueFrom: { secretKeyRef: { name: ireefleet, key: admin-token } }
            - name: IREEFLEET_DB
              valueFrom: { secretKeyRef: { name: ireefleet, key: database } }
          volumeMounts:
            - { name: home, mountPath: /var/lib/ireefleet }
            - { name: shared-memory, mountPath: /dev/shm }
      volumes:
        - { name: home, persistentVolumeClaim: { claimName: ireefleet-home } }
        - { name: shared-memory, emptyDir: { medium: Memory } }
---
apiVersion: v1
kind: Service
metadata:
  name: ireefleet
spec:
  selector: { app: ireefleet }
  ports: [{ port: 8340 }]
