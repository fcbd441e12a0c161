apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  progressDeadlineSeconds: 3600  # For a download and a first compilation.
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: &labels
      app.kubernetes.io/component: worker
      role: both
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 75  # The timeout, and 15 s to exit.
      containers:
        - name: tercet
          image: tercet-worker
          args:
            - --shutdown-timeout=60
          env:
            - name: TERCET_ROLE
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['role']"}
          ports:
            - {name: grpc, containerPort: 50061}
          # The limits set the number of threads and the size of the KV pool.
          resources:
            limits: {cpu: "4", memory: 8Gi}
      volumes:
        - name: cell-tls
          secret: {secretName: worker-tls}
