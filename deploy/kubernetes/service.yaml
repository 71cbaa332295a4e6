apiVersion: v1
kind: Service
metadata:
  name: evenkeel
spec:
  type: LoadBalancer
  # Keeps the client's address, for client_ip and X-Forwarded-For.
  externalTrafficPolicy: Local
  selector: { app.kubernetes.io/name: evenkeel }
  ports:
    - { name: http, port: 80, targetPort: http }
