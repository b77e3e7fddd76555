apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server.yaml]
images:
  - {name: longreach, newName: registry.example.com/longreach, newTag: 0.1.0-gpu} # where you pushed it
configMapGenerator:
  - name: longreach
    literals: # any of the server's settings; a change restarts the pods
      - LONGREACH_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - LONGREACH_DEVICE=cuda
      - LONGREACH_TENSOR_PARALLEL=1
      - LONGREACH_CONTEXT_PARALLEL=1
patches:
  - target: {kind: Deployment, name: longreach}
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/resources/limits/nvidia.com~1gpu
        value: 1 # GPUs in each pod: LONGREACH_TENSOR_PARALLEL times LONGREACH_CONTEXT_PARALLEL
