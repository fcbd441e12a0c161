# One target for each role: scheduler, worker, gpu-worker, tpu-worker, drafter (n-gram) and eagle3-drafter.
# Arguments of `docker run` are the role's MODEL and flags.

FROM python:3.12-slim AS base
WORKDIR /source
COPY pyproject.toml requirements.lock unused-packages.txt ./
RUN pip install --no-cache-dir --constraint requirements.lock uv
# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --create-home tercet && install --directory --owner tercet /models /compiled /keys /kv
RUN python -m venv --without-pip /opt/tercet
# Without bytecode, importing vLLM takes more than twice as long at every start.
ENV VIRTUAL_ENV=/opt/tercet PATH=/opt/tercet/bin:$PATH \
    UV_CONSTRAINT=requirements.lock UV_BUILD_CONSTRAINT=requirements.lock UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 \
    UV_EXCLUDE=unused-packages.txt \
    HF_HOME=/models HF_HUB_DISABLE_PROGRESS_BARS=1 TERCET_HOST=0.0.0.0 \
    TERCET_COMPILATION_CACHE_DIR=/models/compiled

# With no compiler the wheel has no CPU kernels, which only a model needs.
FROM base AS plain-wheel
COPY . .
RUN uv build --wheel --out-dir wheel

FROM base AS native-wheel
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . .
RUN uv build --wheel --out-dir wheel

# In every target the dependencies come first, so that a change to Tercet's source leaves their layer cached.
FROM base AS scheduler
RUN uv pip install --requirements pyproject.toml --extra scheduler
COPY --from=plain-wheel /source/wheel wheel
RUN uv pip install --no-deps wheel/*.whl
USER 10001
EXPOSE 8000 50051
ENTRYPOINT ["tercet", "scheduler"]

FROM base AS drafter
RUN uv pip install --requirements pyproject.toml --extra drafter
COPY --from=plain-wheel /source/wheel wheel
RUN uv pip install --no-deps wheel/*.whl
USER 10001
EXPOSE 50071
ENTRYPOINT ["tercet", "drafter", "--speculative=ngram"]

FROM base AS model-dependencies
RUN uv pip install --requirements pyproject.toml --extra worker

FROM model-dependencies AS model-runtime
COPY --from=native-wheel /source/wheel wheel
RUN uv pip install --no-deps wheel/*.whl
USER 10001

FROM model-runtime AS worker
EXPOSE 50061
ENTRYPOINT ["tercet", "worker"]

FROM model-runtime AS eagle3-drafter
EXPOSE 50071
ENTRYPOINT ["tercet", "drafter", "--speculative=eagle3"]

# CUDA's libraries are Python packages, and NVIDIA's container toolkit adds the host's driver.
FROM model-dependencies AS gpu-worker
RUN uv pip install --requirements pyproject.toml --extra gpu --extra ray
COPY --from=native-wheel /source/wheel wheel
RUN uv pip install --no-deps wheel/*.whl
# A container that is given no GPU then stops, and does not serve on the CPU.
ENV TERCET_PLATFORM=gpu NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
EXPOSE 50061
ENTRYPOINT ["tercet", "worker"]

# For x86-64 only, as libtpu is.
FROM model-dependencies AS tpu-worker
RUN uv pip install --requirements pyproject.toml --extra tpu --extra ray
COPY --from=native-wheel /source/wheel wheel
RUN uv pip install --no-deps wheel/*.whl
USER 10001
EXPOSE 50061
ENTRYPOINT ["tercet", "worker"]
