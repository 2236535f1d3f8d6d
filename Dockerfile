# One image for every part. To add your own controllers, see docs/deploy.md.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
RUN python -m venv /opt/decklog
COPY . /source
RUN /opt/decklog/bin/pip install --no-cache-dir '/source[cel,nkeys]'

FROM ${BASE}
COPY --from=build /opt/decklog /opt/decklog
# /tmp is the only place that a part writes to, so the root file system can be read-only.
ENV PATH=/opt/decklog/bin:$PATH HOME=/tmp PYTHONUNBUFFERED=1
WORKDIR /app
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["decklog"]
CMD ["--help"]
