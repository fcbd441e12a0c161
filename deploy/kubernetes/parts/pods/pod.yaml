apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tercet
          envFrom:
            - configMapRef: {name: cell}
          env:
            - name: TERCET_CELL_KEY
              valueFrom:
                secretKeyRef: {name: keys, key: cell-key}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: keys, key: hf-token, optional: true}
          # The probe port has no TLS, which the kubelet's gRPC probes do not speak.
          startupProbe:
            grpc: {port: 8081, service: liveness}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            grpc: {port: 8081, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 12  # A worker that imports or traces can hold the interpreter for long.
          readinessProbe:
            grpc: {port: 8081}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cell-tls, mountPath: /cell-tls, readOnly: true}
            - {name: models, mountPath: /models}
            - {name: home, mountPath: /home/tercet}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
