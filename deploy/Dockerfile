# A worker. From the repository's root: docker build -f deploy/Dockerfile -t redea .
# Tasks get the programs of this image, so add the toolchains that yours need.
FROM python:3.13-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates curl git openssh-client ripgrep \
    && rm -rf /var/lib/apt/lists/* \
    && pip install --no-cache-dir uv \
    && useradd --create-home --uid 1000 redea
WORKDIR /opt/redea
COPY pyproject.toml uv.lock README.md LICENSE ./
COPY src src
RUN uv sync --locked --no-dev --no-editable --extra fleet --compile-bytecode --no-cache \
    && ln -s /opt/redea/.venv/bin/redea /usr/local/bin/redea
USER redea
WORKDIR /home/redea
ENTRYPOINT ["redea"]
CMD ["worker"]
