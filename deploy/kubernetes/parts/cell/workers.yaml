# Headless, since the scheduler dials every worker itself.
apiVersion: v1
kind: Service
metadata:
  name: workers
spec:
  clusterIP: None
  selector: {app.kubernetes.io/component: worker}
  ports:
    - {name: grpc, port: 50061, targetPort: grpc}
---
# A worker that is evicted moves its streams to the others.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: workers
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
