# Workers that decode, each on a slice of several hosts.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../decode
components:
  - ../pods
  - ../slice
