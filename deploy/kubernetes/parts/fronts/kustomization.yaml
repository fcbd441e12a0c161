# Gives a cell fronts that scale on their own. Clients call the Service `fronts`.
# The scheduler keeps its own front, as the one target for Prometheus: every front reports the whole cell.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - ../front
  - service.yaml
patches:
  - path: scheduler.yaml
