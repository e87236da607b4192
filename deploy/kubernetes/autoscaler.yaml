# Adds replicas when requests wait in Triton's queues. The metric comes from ../prometheus-adapter-values.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: boxsieve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: boxsieve}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: triton_queue_seconds}
        target: {type: AverageValue, averageValue: 20m} # 20 ms per request and model
  behavior:
    # Queue time grows much faster than load, and a replica is slow to start, so go step by step.
    scaleUp:
      policies: [{type: Pods, value: 2, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 120}]
