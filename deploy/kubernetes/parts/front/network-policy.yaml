apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: fronts
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: front}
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
  name: scheduler-for-fronts
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: scheduler}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: front}
      ports: [{port: 50081}]
