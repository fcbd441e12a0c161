apiVersion: apps/v1
kind: Deployment
metadata:
  name: front
spec:
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/component: front}
  template:
    metadata:
      labels: {app.kubernetes.io/component: front}
    spec:
      terminationGracePeriodSeconds: 105  # The delay, the timeout, and 15 s to exit.
      containers:
        - name: tercet
          image: tercet-scheduler
          command: [tercet, front]
          args:
            - --scheduler-address=scheduler-for-fronts:50081
            - --shutdown-delay=30
            - --shutdown-timeout=60
          # The scheduler refuses a front whose keys, or other settings for clients, differ from its own.
          env:
            - name: CLIENT_KEYS
              valueFrom:
                secretKeyRef: {name: keys, key: api-key}
            - name: METRICS_KEY
              valueFrom:
                secretKeyRef: {name: keys, key: metrics-key}
            - name: TERCET_API_KEY
              value: $(CLIENT_KEYS) $(METRICS_KEY)
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 50051}
          resources:
            requests: {cpu: "1", memory: 1536Mi}
            limits: {memory: 1536Mi}
          volumeMounts:
            - {name: front-tls, mountPath: /front-tls, readOnly: true}
      volumes:
        - name: cell-tls
          secret: {secretName: front-role-tls}
        - name: front-tls  # For clients, as in the scheduler's pod.
          secret: {secretName: front-tls, optional: true}
---
apiVersion: v1
kind: Service
metadata:
  name: fronts
spec:
  selector: {app.kubernetes.io/component: front}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: fronts
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/component: front}
