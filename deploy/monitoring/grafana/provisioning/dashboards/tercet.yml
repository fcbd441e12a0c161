apiVersion: 1
providers:
  - name: Tercet
    type: file
    options:
      path: /var/lib/grafana/dashboards
