# kubectl apply --kustomize deploy. See docs/operating/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes/deployment.yaml
  - kubernetes/service.yaml
  - kubernetes/disruption-budget.yaml
images:
  - {name: agentpool, newName: agentpool, newTag: "0.2.0"}  # where you pushed yours
configMapGenerator:
  - {name: agentpool, files: [agents.yml]}  # named by its content, so that a change rolls out
