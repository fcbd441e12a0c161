# All of a cell but its workers.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../namespace
  - scheduler.yaml
  - drafter.yaml
  - workers.yaml
  - network-policy.yaml
configMapGenerator:
  # Every role gets these as variables, and reads those of its own flags. A change restarts them all.
  - name: cell
    literals:
      - TERCET_PROBE_PORT=8081
      - TERCET_CELL_TLS_DIR=/cell-tls
      - TERCET_SPECULATIVE=ngram
