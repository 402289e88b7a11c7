# Prometheus scrapes one server. Replace the address, and put the API key in a file beside this one.
# A server without a key needs no `authorization`.
scrape_configs:
  - job_name: splitflash
    scrape_interval: 15s  # what Grafana's data source assumes, unless you tell it otherwise
    authorization:
      credentials_file: splitflash-api-key
    static_configs:
      - targets: ["127.0.0.1:8000"]
