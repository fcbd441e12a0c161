# A cell's label goes here too, so that its autoscalers count only its own workers' load.
commonLabels:
  - {kind: HorizontalPodAutoscaler, path: spec/metrics/external/metric/selector/matchLabels}
