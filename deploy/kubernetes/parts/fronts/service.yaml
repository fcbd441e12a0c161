apiVersion: v1
kind: Service
metadata:
  name: scheduler-for-fronts
spec:
  publishNotReadyAddresses: true  # Fronts join before the first worker does.
  selector: {app.kubernetes.io/component: scheduler}
  ports:
    - {name: fronts, port: 50081, targetPort: fronts}
