# Replicas of Triton with one GPU each, reachable inside the cluster by pods that are labelled as clients.
# To roll out another detector, edit the export's arguments and apply again. `kubectl rollout undo` goes back.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: boxsieve
spec:
  # No `replicas`: the autoscaler owns that number.
  selector:
    matchLabels: {app.kubernetes.io/name: boxsieve}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # a rollout needs no spare GPU
  progressDeadlineSeconds: 3600 # its first replica exports the detector and builds the plans
  template:
    metadata:
      labels: {app.kubernetes.io/name: boxsieve}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 110 # the pause before stopping, then the longest that `serve` drains
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: boxsieve}
      initContainers:
        - name: export
          image: registry.example.com/boxsieve-exporter:0.1.0
          env: &repository # any change to this template gives a new one, so replicas of the old one are not disturbed
            - name: ROLLOUT
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['pod-template-hash']"}
            - {name: REPOSITORY, value: /models/rollouts/$(ROLLOUT)}
          args: [export_once.sh, $(REPOSITORY), boxsieve, export, detr, --target, tensorrt, --no-build]
          resources:
            requests: {cpu: "2", memory: 8Gi}
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
        # A plan fits one TensorRT version and one kind of GPU: in a mixed cluster, give the replicas a nodeSelector.
        - name: plans
          image: &server registry.example.com/boxsieve:0.1.0
          env: *repository
          args: [flock, $(REPOSITORY).lock, $(REPOSITORY)/build_plans.sh]
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext: *unprivileged
          volumeMounts:
            - {name: models, mountPath: /models}
      containers:
        - name: triton
          image: *server
          env: *repository
          args:
            - boxsieve
            - serve
            - $(REPOSITORY)
            - --host=0.0.0.0
            # A Service balances connections, not requests. Renewing them moves gRPC clients to new
            # replicas, and off one that is about to stop.
            - --triton-args=--grpc-max-connection-age=10000
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources:
            requests: {cpu: "4", memory: 12Gi}
            limits: {memory: 12Gi, nvidia.com/gpu: 1}
          startupProbe: # kernels compile while the models load
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop: # keep answering until the Service has dropped this pod and its clients have moved
              exec: {command: [sleep, "20"]}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: boxsieve-models}
        - name: shared-memory # tensors reach Python models through it; it counts towards the memory limit
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: boxsieve
spec:
  type: ClusterIP
  selector: {app.kubernetes.io/name: boxsieve}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: boxsieve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: boxsieve}
---
# Triton has no authentication, so the network says who may call it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: boxsieve
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: boxsieve}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {boxsieve-client: "true"}
      ports: [{port: http}, {port: grpc}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: metrics}]
