# Keeps the KV blocks that leave a worker's device in host memory and on a volume. For workers of one host each.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: worker.yaml
    target: {kind: Deployment, name: worker.*}
