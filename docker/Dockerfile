# One image for the server, the workers and Dask, so that their versions agree. Build it from the project's root.
FROM python:3.11.13-slim-bookworm

ENV DO_NOT_TRACK=1 \
    PREFECT_SERVER_ANALYTICS_ENABLED=false \
    PREFECT_SERVER_UI_STATIC_DIRECTORY=/home/feedmill/ui \
    PYTHONUNBUFFERED=1

RUN --mount=type=bind,target=/source,rw \
    pip install --no-cache-dir --constraint /source/constraints.txt "/source[dask,sentences,tensorflow]" \
    && useradd --create-home --uid 1000 feedmill

USER 1000
WORKDIR /data
CMD ["feedmill", "--help"]
