# The tested set-up, for other systems:
#   docker build -t nebula .
#   docker run --rm -v "$PWD:/work" nebula nebula train job.toml --out runs/first
FROM debian:12 AS build
COPY . /src
RUN /src/tools/dev package --out /dist

FROM debian:12-slim
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates openmpi-bin openssh-client \
    python3-venv \
 && rm -rf /var/lib/apt/lists/*
ARG EXTRAS=huggingface
RUN --mount=from=build,source=/dist,target=/dist python3 -m venv /opt/nebula \
 && /opt/nebula/bin/pip install --no-cache-dir "$(echo /dist/*.whl)[$EXTRAS]"
ENV PATH=/opt/nebula/bin:$PATH
WORKDIR /work
CMD ["nebula", "doctor"]
