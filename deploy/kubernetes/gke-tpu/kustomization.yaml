# A cell on GKE with prefill and decode apart. Each worker has a host with four v6e chips.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: tercet
resources:
  - ../parts/cell
  - ../parts/prefill
  - ../parts/decode
components:
  - ../parts/pods
configMapGenerator:
  - name: cell
    behavior: merge
    literals:
      - TERCET_MODEL=meta-llama/Llama-3.1-8B-Instruct
patches:
  - path: tpu.yaml
    target: {kind: Deployment, name: worker-.*}
