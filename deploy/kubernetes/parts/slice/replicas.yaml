# The controller tells each pod its leader's name, and its place in the slice.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: worker
  annotations:
    # On GKE, a node pool is one slice.
    leaderworkerset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  startupPolicy: LeaderCreated  # The leader is not ready until the others have joined.
  leaderWorkerTemplate:
    size: 4
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate: {}  # Like the two below, kustomization.yaml fills it from leader.yaml.
    workerTemplate:
      metadata:
        labels: {app.kubernetes.io/component: follower}
      spec:
        nodeSelector: {}
        terminationGracePeriodSeconds: 90
        automountServiceAccountToken: false
        enableServiceLinks: false
        securityContext:
          runAsNonRoot: true
          fsGroup: 10001
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: tercet-tpu-worker
            resources: {}
            command: [ray, start]
            args:
              - --block
              - --address=$(LWS_LEADER_ADDRESS):6379
              - --node-ip-address=$(POD_IP)
              - --node-manager-port=6380
              - --disable-usage-stats
            env:
              - name: POD_IP
                valueFrom:
                  fieldRef: {fieldPath: status.podIP}
              - {name: RAY_worker_niceness, value: "0"}
              - {name: RAY_AUTH_MODE, value: token}
              - name: RAY_AUTH_TOKEN
                valueFrom:
                  secretKeyRef: {name: keys, key: ray-token}
              - name: HF_TOKEN
                valueFrom:
                  secretKeyRef: {name: keys, key: hf-token, optional: true}
            # It has no liveness probe: the leader watches it, and its exit restarts the group.
            readinessProbe:
              tcpSocket: {port: 6380}
            lifecycle:
              preStop:
                sleep: {seconds: 75}  # The leader needs every host while it drains.
            securityContext:
              allowPrivilegeEscalation: false
              readOnlyRootFilesystem: true
              capabilities: {drop: [ALL]}
            volumeMounts:
              - {name: models, mountPath: /models}
              - {name: home, mountPath: /home/tercet}
              - {name: tmp, mountPath: /tmp}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - {name: models, emptyDir: {}}
          - {name: home, emptyDir: {}}
          - {name: tmp, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory}}
