# What the replicas share: a model repository for each of the last five rollouts. The first replica of each fills it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: boxsieve-models
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 10Gi}
