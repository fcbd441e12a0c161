# Prompts that wait, or share a step, make first tokens late.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: worker
spec:
  metrics:
    - type: External
      external:
        metric:
          name: tercet_worker_requests_waiting
          selector:
            matchLabels: {role: prefill}
        target: {type: AverageValue, averageValue: "2"}
    - type: External
      external:
        metric:
          name: tercet_worker_requests_running
          selector:
            matchLabels: {role: prefill}
        target: {type: AverageValue, averageValue: "2"}
