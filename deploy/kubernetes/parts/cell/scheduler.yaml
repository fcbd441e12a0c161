apiVersion: apps/v1
kind: Deployment
metadata:
  name: scheduler
spec:
  # A worker takes one scheduler at a time. For more schedulers, run more cells.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/component: scheduler}
  template:
    metadata:
      labels: {app.kubernetes.io/component: scheduler}
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    spec:
      terminationGracePeriodSeconds: 105  # The delay, the timeout, and 15 s to exit.
      containers:
        - name: tercet
          image: tercet-scheduler
          args:
            - --worker-addresses=workers:50061
            - --drafter-addresses=drafter:50071
            - --shutdown-delay=30
            - --shutdown-timeout=60
          env:
            - name: CLIENT_KEYS
              valueFrom:
                secretKeyRef: {name: keys, key: api-key}
            - name: METRICS_KEY
              valueFrom:
                secretKeyRef: {name: keys, key: metrics-key}
            - name: TERCET_API_KEY
              value: $(CLIENT_KEYS) $(METRICS_KEY)
            - {name: TERCET_API_SERVER_COUNT, value: "1"}  # Each further one needs a core and 1 GiB.
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: front-tls, mountPath: /front-tls, readOnly: true}
      volumes:
        - name: cell-tls
          secret: {secretName: scheduler-tls}
        - name: front-tls
          secret: {secretName: front-tls, optional: true}
---
apiVersion: v1
kind: Service
metadata:
  name: scheduler
spec:
  selector: {app.kubernetes.io/component: scheduler}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
