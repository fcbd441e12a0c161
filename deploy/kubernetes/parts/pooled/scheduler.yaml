# The picker knows an endpoint by its pod's address, and subscribes to events at that address. So the endpoint
# is the scheduler's pod, and a cell in a pool grows its fronts there, with --api-server-count.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: scheduler
spec:
  template:
    spec:
      containers:
        - name: tercet
          env:
            - name: CELL
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['cell']"}
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            # The topic ends with the name by which requests ask for the model. There is no replay endpoint,
            # since a subscriber that joins is sent all that is cached.
            - name: TERCET_KV_EVENTS_CONFIG
              value: '{"enable_kv_cache_events": true, "topic": "kv@$(POD_IP):8000@$(TERCET_MODEL)"}'
            - {name: TERCET_KEYLESS_METRICS, value: "true"}  # The picker sends no key.
          ports:
            - {name: kv-events, containerPort: 5557}
