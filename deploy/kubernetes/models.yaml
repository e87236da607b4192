# The model repository that all replicas share, and the job that fills it. Let the job finish before the rest.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: boxsieve-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: boxsieve-models
spec:
  backoffLimit: 2
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: export
          image: registry.example.com/boxsieve-exporter:0.1.0
          args: [boxsieve, export, detr, --out, /models/detr, --target, tensorrt, --no-build]
          resources:
            requests: {cpu: "2", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
      containers:
        # A plan fits one TensorRT version and one kind of GPU: use the replicas' image, and their kind of node.
        - name: plans
          image: registry.example.com/boxsieve:0.1.0
          args: [/models/detr/build_plans.sh]
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: boxsieve-models}
