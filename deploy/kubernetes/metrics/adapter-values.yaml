# Values for the Helm chart of prometheus-adapter, which hands the workers' gauges to the autoscalers of every cell.
rules:
  external:
    - seriesQuery: '{__name__=~"tercet_worker_(requests_running|requests_waiting|kv_cache_usage_ratio)",namespace!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
      metricsQuery: sum by (role) (<<.Series>>{<<.LabelMatchers>>})
