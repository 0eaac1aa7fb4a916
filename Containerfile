FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY charts charts
COPY src src
RUN python -m venv /opt/gpufleet && /opt/gpufleet/bin/pip install --no-cache-dir --constraint constraints.txt '.[dispatch]'

FROM python:3.11-slim
COPY --from=build /opt/gpufleet /opt/gpufleet
ENV PATH=/opt/gpufleet/bin:$PATH
USER 65532:65532
ENTRYPOINT ["gpufleet"]
