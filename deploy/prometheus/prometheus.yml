global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: convserve
    dns_sd_configs:
      - names: [server, replica, gpu]
        type: A
        port: 8080
