apiVersion: apps/v1
kind: Deployment
metadata:
  name: drafter
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: drafter}
  template:
    metadata:
      labels: {app.kubernetes.io/component: drafter}
    spec:
      terminationGracePeriodSeconds: 15  # It stops at once, which costs only drafts.
      containers:
        - name: tercet
          image: tercet-drafter
          ports:
            - {name: grpc, containerPort: 50071}
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 1Gi}
      volumes:
        - name: cell-tls
          secret: {secretName: drafter-tls}
---
# A worker keeps one stream open, and so stays with the pod that it first reaches.
apiVersion: v1
kind: Service
metadata:
  name: drafter
spec:
  selector: {app.kubernetes.io/component: drafter}
  ports:
    - {name: grpc, port: 50071, targetPort: grpc}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: drafter
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: drafter}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 50}
