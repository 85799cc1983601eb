global:
  scrape_interval: 5s

# Router and workers give their latencies the same names, so a query picks a job.
scrape_configs:
  - job_name: router
    authorization:
      credentials_file: api-key
    static_configs:
      - targets: ["router:8000"]
  - job_name: prefill
    static_configs:
      - targets: ["prefill:8100"]
  - job_name: decode
    static_configs:
      - targets: ["decode:8101"]
