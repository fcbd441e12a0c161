# KV events hold every prompt and reply as token ids, with no key and no encryption. Only the picker may read them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: pool
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: scheduler}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: picker}
      ports: [{port: 8000}, {port: 5557}]
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: gateway}
      ports: [{port: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: picker
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: picker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: gateway}
      ports: [{port: 9002}]
