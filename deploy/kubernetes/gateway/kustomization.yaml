# Two cells behind the Kubernetes inference gateway, with llm-d's endpoint picker routing by their KV events.
# It needs the CRDs of the Gateway API and its Inference Extension, and a Gateway (see route.yaml).
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tercet
resources:
  - ../parts/namespace
  - cell-a
  - cell-b
  - route.yaml
  - picker.yaml
  - picker-access.yaml
  - network-policy.yaml
configMapGenerator:
  - name: render-proxy
    files: [render-proxy.cfg]
