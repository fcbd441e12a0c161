apiVersion: apps/v1
kind: Deployment
metadata:
  name: picker
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: picker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: picker}
    spec:
      serviceAccountName: picker
      enableServiceLinks: false
      terminationGracePeriodSeconds: 130  # Replies pass through it, so it outlasts a scheduler's draining.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: picker
          image: ghcr.io/llm-d/llm-d-router-endpoint-picker:v0.10.0
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: MODEL
              valueFrom:
                configMapKeyRef: {name: cell-a, key: TERCET_MODEL}
          args:
            - --pool-name=cells
            - --pool-namespace=$(NAMESPACE)
            - --refresh-metrics-interval=200ms  # A scheduler answers each scrape between its steps.
            - --metrics-endpoint-auth=false  # The network policy lets nobody in.
            - --enable-pprof=false
            - --tracing=false
            - |
              --config-text=apiVersion: llm-d.ai/v1alpha1
              kind: EndpointPickerConfig
              plugins:
                - type: token-producer
                  parameters:
                    modelName: "$(MODEL)"
                    vllm: {url: "http://127.0.0.1:8000"}
                - type: precise-prefix-cache-producer
                  parameters:
                    # The workers' own, which is the block_size of vllm:cache_config_info.
                    tokenProcessorConfig: {blockSizeTokens: 16}
                    kvEventsConfig:
                      topicFilter: kv@
                      podDiscoveryConfig: {socketPort: 5557}
                    indexerConfig:
                      # A block takes an entry for each cell, medium and full-attention group that has it.
                      kvBlockIndexConfig:
                        inMemoryConfig: {size: 2000000, podCacheSize: 64}
                      kvCacheBackendConfigs:
                        - {name: gpu, weight: 1.0}
                        - {name: cpu, weight: 0.8}
                        - {name: storage, weight: 0.5}
                - type: prefix-cache-scorer
                  parameters: {prefixMatchInfoProducerName: precise-prefix-cache-producer}
                - type: kv-cache-utilization-scorer
                - type: queue-scorer
                - type: max-score-picker
                - type: single-profile-handler
                - type: endpoint-notification-source
                - type: metrics-data-source
                - type: core-metrics-extractor
              dataLayer:
                sources:
                  - pluginRef: metrics-data-source
                    extractors: [{pluginRef: core-metrics-extractor}]
                  - pluginRef: endpoint-notification-source
                    extractors: [{pluginRef: precise-prefix-cache-producer}]
              schedulingProfiles:
                - name: default
                  plugins:
                    - {pluginRef: prefix-cache-scorer, weight: 3}
                    - {pluginRef: kv-cache-utilization-scorer, weight: 2}
                    - {pluginRef: queue-scorer, weight: 2}
                    - {pluginRef: max-score-picker}
          ports:
            - {name: ext-proc, containerPort: 9002}
          livenessProbe: &probe
            grpc: {port: 9003, service: inference-extension}
            initialDelaySeconds: 5
          readinessProbe: *probe
          resources:
            requests: {cpu: "2", memory: 4Gi}
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
        - name: render-proxy
          image: docker.io/library/haproxy:3.0
          command: [haproxy, -db, -f, /config/render-proxy.cfg]
          env:
            - {name: LISTEN, value: "127.0.0.1:8000"}
            - {name: CELLS, value: "cells:8000"}
            - name: API_KEY
              valueFrom:
                secretKeyRef: {name: keys, key: metrics-key}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 128Mi}
          securityContext:
            runAsUser: 99  # The image names its user, which Kubernetes cannot tell from root.
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: render-proxy, mountPath: /config, readOnly: true}
      volumes:
        - name: render-proxy
          configMap: {name: render-proxy}
---
apiVersion: v1
kind: Service
metadata:
  name: picker
spec:
  selector: {app.kubernetes.io/component: picker}
  ports:
    - {name: ext-proc, port: 9002, targetPort: ext-proc, appProtocol: kubernetes.io/h2c}
