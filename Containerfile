FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY charts charts
COPY src src
RUN python -m venv /opt/gpufleet && /opt/gpufleet/bin/pip install --no-cache-dir --constraint constraints.txt '.[dispatch]'

# The agent renders charts with it. Go checks the source against its checksum database.
FROM docker.io/library/golang:1.26 AS helm
RUN CGO_ENABLED=0 go install -ldflags='-s -w' helm.sh/helm/v4/cmd/helm@v4.2.0

FROM python:3.11-slim
COPY --from=build /opt/gpufleet /opt/gpufleet
COPY --from=helm /go/bin/helm /usr/local/bin/helm
COPY --from=docker.io/library/nats:2.10.27 /nats-server /usr/local/bin/nats-server
ENV PATH=/opt/gpufleet/bin:$PATH
USER 65532:65532
ENTRYPOINT ["gpufleet"]
