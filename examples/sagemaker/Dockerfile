# Serves the prepared folder that SageMaker mounts, read-only, at /opt/ml/model. docs/fleet.md explains it.
ARG BASE=vllm-neuron-loader
FROM ${BASE}

ENV HOME=/tmp NEURON_LOADER_CACHE=/tmp/cache
USER 1000
# SageMaker adds the argument `serve`, which the shell takes as its own name.
ENTRYPOINT ["sh", "-c", "exec neuron-prep serve /opt/ml/model --cached-only -- --port 8080"]
