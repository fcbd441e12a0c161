apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: cells
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: scheduler}
  targetPorts: [{number: 8000}]
  endpointPickerRef:
    name: picker
    port: {number: 9002}
    failureMode: FailOpen  # Without the picker, any cell will do.
---
# For the calls that any cell answers alike.
apiVersion: v1
kind: Service
metadata:
  name: cells
spec:
  selector: {app.kubernetes.io/component: scheduler}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# It names each path, so that /metrics, which has no key here, and the operator's routes stay inside.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: cells
spec:
  parentRefs:
    - {name: inference-gateway, namespace: gateway}  # Yours. Its listener must allow routes from this namespace.
  rules:
    - matches:
        - path: {type: Exact, value: /v1/completions}
        - path: {type: Exact, value: /v1/chat/completions}
        - path: {type: Exact, value: /v1/responses}
        - path: {type: Exact, value: /v1/messages}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: cells}
      timeouts: {request: 0s}  # A reply may take any time. Remove this on GKE, which has its own setting.
    - matches:
        - path: {type: Exact, value: /v1/models}
        - path: {type: Exact, value: /v1/messages/count_tokens}
      backendRefs:
        - {name: cells, port: 8000}
