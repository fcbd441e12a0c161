global:
  scrape_interval: 5s

scrape_configs:
  - job_name: tercet
    authorization:
      credentials_file: /etc/prometheus/api-key
    static_configs:
      - targets: ["scheduler:8000"]
