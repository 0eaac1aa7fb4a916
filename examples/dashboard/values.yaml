# The dashboard behind oauth2-proxy, for the members of one group. See docs/tasks/share-the-dashboard.md.
dashboard:
  enabled: true
  url: https://gpus.example.com
  clusterName: prod-eu
  prometheus:
    url: http://prometheus-operated.monitoring:9090
  proxy:
    image: quay.io/oauth2-proxy/oauth2-proxy:v7.15.1
    args:
      - --http-address=:4180
      - --upstream=http://127.0.0.1:8471
      - --redirect-url=https://gpus.example.com/oauth2/callback
      - --provider=oidc
      - --oidc-issuer-url=https://login.example.com
      - --email-domain=example.com
      - --allowed-group=gpu-team
      # The group is checked at sign-in, and by default a session lasts for a week.
      - --cookie-expire=8h
    envFrom:
      - secretRef: {name: gpufleet-dashboard-proxy}
    ports:
      - containerPort: 4180
    readinessProbe:
      httpGet: {path: /ping, port: 4180}
