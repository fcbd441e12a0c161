apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      securityContext:
        fsGroupChangePolicy: OnRootMismatch  # Or each mount would open the blocks' files to the group.
      containers:
        - name: tercet
          env:
            - {name: TERCET_KV_OFFLOADING_SIZE, value: "1"}  # In GiB, out of the container's memory.
            # Below the mount, so that the worker makes the folder and keeps it private.
            - {name: TERCET_KV_OFFLOADING_DIR, value: /kv/blocks}
            - {name: TERCET_KV_OFFLOADING_DISK_SIZE, value: "56"}  # In GiB, and less than the volume.
          volumeMounts:
            - {name: kv, mountPath: /kv}
      volumes:
        # It lasts as long as the pod. For blocks that outlive pods, name a ReadWriteMany claim here instead.
        - name: kv
          ephemeral:
            volumeClaimTemplate:
              spec:
                accessModes: [ReadWriteOnce]
                resources:
                  requests: {storage: 64Gi}
