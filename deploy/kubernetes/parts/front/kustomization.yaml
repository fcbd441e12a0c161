# Fronts in pods of their own. ../fronts adds them to a cell.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - autoscaler.yaml
  - network-policy.yaml
components:
  - ../pods
