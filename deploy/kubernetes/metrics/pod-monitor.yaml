# Has the Prometheus operator scrape a cell. Apply it in the cell's namespace.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: scheduler
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: scheduler}
  podTargetLabels: [cell]  # For the autoscalers of cells that share a namespace.
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: keys, key: metrics-key}
