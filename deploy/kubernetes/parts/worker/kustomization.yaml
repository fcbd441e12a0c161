# Workers on the CPU that do both prefill and decode.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - deployment.yaml
  - autoscaler.yaml
