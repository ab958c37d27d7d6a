# An ordinary Deployment, with runtimeClassName added. The image is the lab's.
apiVersion: v1
kind: ConfigMap
metadata:
  name: site
data:
  index.html: |
    hello from a ConfigMap
---
apiVersion: v1
kind: Secret
metadata:
  name: site
stringData:
  API_KEY: example-key
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: site
spec:
  replicas: 2
  selector:
    matchLabels: {app: site}
  template:
    metadata:
      labels: {app: site}
    spec:
      runtimeClassName: torpor
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: web
          image: 10.200.0.1:5000/lab/token:1
          # Process 1 gets SIGTERM only if it has a handler, which httpd has not.
          command: [sh, -c, "trap exit TERM; httpd -f -v -p 8080 -h /site & wait"]
          ports:
            - {name: http, containerPort: 8080}
          envFrom:
            - secretRef: {name: site}
          volumeMounts:
            - {name: site, mountPath: /site}
          readinessProbe:
            httpGet: {path: /, port: http}
            periodSeconds: 2
          livenessProbe:
            tcpSocket: {port: http}
            timeoutSeconds: 5
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 100m}
            limits: {memory: 256Mi}
      volumes:
        - name: site
          configMap: {name: site}
---
apiVersion: v1
kind: Service
metadata:
  name: site
spec:
  selector: {app: site}
  ports:
    - {port: 80, targetPort: http}
