# vLLM on Neuron, started through neuron-prep. BASE is an image that already has vLLM and the Neuron libraries.
#
#   docker build -f examples/Dockerfile --build-arg BASE=your-vllm-neuron-image -t vllm-neuron-loader .
#   docker run --device /dev/neuron0 -p 8000:8000 -e HF_TOKEN -v neuron-cache:/cache vllm-neuron-loader \
#       --model=meta-llama/Meta-Llama-3-8B-Instruct --tensor-parallel-size=2
ARG BASE
FROM ${BASE}

COPY pyproject.toml setup.py README.md LICENSE /src/
COPY neuron_loader /src/neuron_loader
RUN pip install --no-cache-dir "/src[s3]"

# Keep this on a volume, and later starts neither convert nor compile.
ENV NEURON_LOADER_CACHE=/cache
EXPOSE 8000

# The arguments of `docker run` are vLLM's own.
ENTRYPOINT ["neuron-prep", "serve", "--"]
CMD []
