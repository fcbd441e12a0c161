# The metrics are the scheduler's, by way of ../../metrics. Each target is for one worker.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: worker}
  minReplicas: 1
  maxReplicas: 8
  # A worker takes minutes to load, and its prefix cache leaves with it.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 30
      policies: [{type: Pods, value: 2, periodSeconds: 300}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
  metrics:
    - type: External
      external:
        metric:
          name: tercet_worker_requests_running
          selector:
            matchLabels: {role: both}
        target: {type: AverageValue, averageValue: "16"}
    - type: External
      external:
        metric:
          name: tercet_worker_requests_waiting
          selector:
            matchLabels: {role: both}
        target: {type: AverageValue, averageValue: "4"}
    - type: External
      external:
        metric:
          name: tercet_worker_kv_cache_usage_ratio
          selector:
            matchLabels: {role: both}
        target: {type: AverageValue, averageValue: 700m}
