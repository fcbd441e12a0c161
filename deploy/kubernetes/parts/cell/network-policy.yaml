# Nothing may call a pod of the cell but what follows. A node always reaches its own pods' probes.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: closed
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: scheduler
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: scheduler}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {tercet-client: "true"}
      ports: [{port: 8000}, {port: 50051}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: workers
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: scheduler}
      ports: [{port: 50061}]
---
# KV blocks, Ray and the collectives use ports that the system chooses.
# Only KV blocks are encrypted, and not with --kv-transfer=direct.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: hosts
spec:
  podSelector: &hosts
    matchLabels: {}  # Takes the cell's label, where cells share a namespace.
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [worker, follower]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *hosts
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: drafter
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: drafter}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: worker}
      ports: [{port: 50071}]
