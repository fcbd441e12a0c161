apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: worker
spec:
  metrics:
    - type: External
      external:
        metric:
          name: tercet_worker_requests_running
          selector:
            matchLabels: {role: both}
        target: {type: AverageValue, averageValue: "128"}
    - type: External
      external:
        metric:
          name: tercet_worker_requests_waiting
          selector:
            matchLabels: {role: both}
        target: {type: AverageValue, averageValue: "8"}
    - type: External
      external:
        metric:
          name: tercet_worker_kv_cache_usage_ratio
          selector:
            matchLabels: {role: both}
        target: {type: AverageValue, averageValue: 700m}
