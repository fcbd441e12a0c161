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
            - {name: TERCET_FRONT_PORT, value: "50081"}
          ports:
            - {name: fronts, containerPort: 50081}
