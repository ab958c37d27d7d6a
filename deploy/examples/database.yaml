# A database with a metrics exporter. The lab's image, which is busybox, plays both parts.
apiVersion: v1
kind: Pod
metadata:
  name: database
  labels: {example: database}
spec:
  runtimeClassName: torpor
  containers:
    # Its data is only in memory, as a cache's is, and a hibernation keeps that.
    - name: store
      image: 10.200.0.1:5000/lab/token:1
      ports: [{name: data, containerPort: 80}]
      readinessProbe: {httpGet: {port: data}, periodSeconds: 2, timeoutSeconds: 10}
      resources:
        requests: {cpu: 100m}
        limits: {memory: 128Mi}
    # The exporter reaches the database on loopback, because the containers of a pod share their network.
    - name: exporter
      image: 10.200.0.1:5000/lab/token:1
      command:
        - sh
        - -c
        - |
          trap exit TERM
          mkdir -p /run/www/cgi-bin
          cat >/run/www/cgi-bin/metrics <<'END'
          #!/bin/sh
          printf 'Content-Type: text/plain\n\nstore_bytes %s\n' "$(wget -qO- 127.0.0.1 | wc -c)"
          END
          chmod +x /run/www/cgi-bin/metrics
          httpd -f -p 9100 -h /run/www & wait
      ports: [{name: metrics, containerPort: 9100}]
      resources: {limits: {memory: 32Mi}}
