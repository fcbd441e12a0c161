# The first host of a slice: Ray's head, and the worker that the scheduler dials.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
  annotations:
    config.kubernetes.io/local-config: "true"
spec:
  template:
    spec:
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
        cloud.google.com/gke-tpu-topology: 4x4
      containers:
        - name: tercet
          image: tercet-tpu-worker
          command:
            - sh
            - -c
            - >-
              ray start --head --port=6379 --node-ip-address=$(POD_IP) --include-dashboard=false --disable-usage-stats
              && exec "$@"
            - sh
            - tercet
            - worker
          args:
            - --platform=tpu
            - --nnodes=4
            - --master-addr=$(POD_IP)
            - --tensor-parallel-size=8
            - --data-parallel-size=2
            - --shutdown-timeout=60
            # KV blocks travel unencrypted, between workers' hosts only (see network-policy.yaml), as Ray's calls
            # and their tokens do. To encrypt the blocks, remove this line, and give the other hosts in
            # replicas.yaml the leader's cell-tls volume and TERCET_CELL_KEY.
            - --kv-transfer=direct
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: RAY_worker_niceness, value: "0"}
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: keys, key: ray-token}
          resources:
            $patch: replace
            requests: {cpu: "16", memory: 256Gi, ephemeral-storage: 200Gi}
            limits: {google.com/tpu: 4}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shm, emptyDir: {medium: Memory}}
