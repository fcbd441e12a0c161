# Many streams make tokens slow, and a full pool preempts them.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: worker
spec:
  minReplicas: 2  # So that one serves while the other is replaced.
  metrics:
    - type: External
      external:
        metric:
          name: tercet_worker_requests_running
          selector:
            matchLabels: {role: decode}
        target: {type: AverageValue, averageValue: "128"}
    - type: External
      external:
        metric:
          name: tercet_worker_requests_waiting
          selector:
            matchLabels: {role: decode}
        target: {type: AverageValue, averageValue: "4"}
    - type: External
      external:
        metric:
          name: tercet_worker_kv_cache_usage_ratio
          selector:
            matchLabels: {role: decode}
        target: {type: AverageValue, averageValue: 700m}
