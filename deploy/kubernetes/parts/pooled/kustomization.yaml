# Makes a cell one endpoint of an inference pool. A pool takes pods only from its own namespace, so the cells
# share it: give each the label `cell: NAME` and the suffix `-NAME`, as ../../gateway/cell-a does.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configurations:
  - label-fields.yaml
patches:
  - path: scheduler.yaml
  - target: {kind: Deployment, name: scheduler}
    patch: |-
      - {op: test, path: /spec/template/spec/containers/0/args/0, value: "--worker-addresses=workers:50061"}
      - {op: replace, path: /spec/template/spec/containers/0/args/0, value: "--worker-addresses=workers-$(CELL):50061"}
      - {op: test, path: /spec/template/spec/containers/0/args/1, value: "--drafter-addresses=drafter:50071"}
      - {op: replace, path: /spec/template/spec/containers/0/args/1, value: "--drafter-addresses=drafter-$(CELL):50071"}
  # The pool has the one namespace.
  - patch: |-
      $patch: delete
      apiVersion: v1
      kind: Namespace
      metadata: {name: tercet}
