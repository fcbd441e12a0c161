# The picker watches the pool and its pods.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: picker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: picker
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, watch, list]
  - apiGroups: [inference.networking.k8s.io]
    resources: [inferencepools]
    verbs: [get, watch, list]
  - apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
    resources: [inferenceobjectives, inferencemodelrewrites]
    verbs: [get, watch, list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: picker
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: picker}
subjects:
  - {kind: ServiceAccount, name: picker}
