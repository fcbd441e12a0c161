# Kustomize adds a hash to the ConfigMap's name, and has to be told where a LeaderWorkerSet uses it.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - kind: LeaderWorkerSet
        path: spec/leaderWorkerTemplate/leaderTemplate/spec/containers/envFrom/configMapRef/name
