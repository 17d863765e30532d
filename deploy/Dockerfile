# From the project's root:  docker build -f deploy/Dockerfile -t sharedpq .
# BASE needs Python 3.11 or later as python3, pip, libstdc++, a shell, and `sleep` for a preStop hook.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
# For a build from a mirror, or from a folder of wheels.
ARG PIP_INDEX_URL
ARG PIP_FIND_LINKS
ARG PIP_NO_INDEX
COPY . /src
RUN python3 -m venv --without-pip /opt/sharedpq \
 && python3 -m pip --python /opt/sharedpq/bin/python install --no-cache-dir --no-compile \
      --constraint /src/constraints.txt '/src[amqp,grpc,kafka,loki,otlp,s3fs]' \
 && python3 -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/sharedpq/lib \
 && install -m 644 /src/deploy/default.yaml /opt/sharedpq/default.yaml

FROM ${BASE}
COPY --from=build /opt/sharedpq /opt/sharedpq
ENV PATH=/opt/sharedpq/bin:/usr/local/bin:/usr/bin:/bin \
    HOME=/tmp \
    SHAREDPQ_CONFIG=/opt/sharedpq/default.yaml
# Slim bases have no bytecode for the standard library. The import compiles the part that sharedpq uses,
# and fails on a base where checksums would fall back to slow Python.
RUN python -c 'import boto3, google_crc32c.cext, sharedpq.admin.server, sharedpq.cli' \
 && install -d -m 775 -o 65532 -g 0 /data
USER 65532:65532
WORKDIR /data
VOLUME /data
EXPOSE 8080 9477
ENTRYPOINT ["sharedpq"]
CMD ["run"]
