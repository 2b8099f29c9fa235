# From the checkout's root: docker build -f container/Dockerfile -t travis234:local .
# BASE is any image of Debian stable or later, such as kalilinux/kali-rolling.
ARG BASE=debian:stable-slim
FROM ${BASE}

# More packages of the base's distribution. Nothing can be installed with apt at run time.
ARG PACKAGES=""
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates curl git python3 python3-venv ripgrep tmux ${PACKAGES} \
    && rm -rf /var/lib/apt/lists/*

# The base's own Python is too old for Travis, but brings the libraries that this one links to.
COPY --from=python:3.15-slim /usr/local /opt/python
RUN --mount=target=/source \
    /opt/python/bin/python3 -m venv /opt/travis \
    && /opt/travis/bin/pip install --no-cache-dir /source \
    && ln -s /opt/travis/bin/travis234 /opt/travis/bin/trvs /usr/local/bin/

RUN useradd --create-home --home-dir /travis-home --shell /bin/bash travis
USER travis
ENV LANG=C.UTF-8 \
    HOME=/travis-home \
    TRAVIS234_CODING_AGENT_DIR=/travis-home/agent \
    TRAVIS234_SANDBOX=1
WORKDIR /travis-home
ENTRYPOINT ["travis234"]
