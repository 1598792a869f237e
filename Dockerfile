# Adds putlane to an image that has pip, and runs its command under `putlane run`:
#   docker build --build-arg BASE=your/image -t your/image:putlane .
ARG BASE=pytorch/pytorch

FROM condaforge/miniforge3 AS build
RUN apt-get update && apt-get install -y --no-install-recommends build-essential
COPY . /putlane
RUN make -C /putlane dist

FROM ${BASE}
RUN --mount=from=build,source=/putlane/build/dist,target=/dist \
    PIP_BREAK_SYSTEM_PACKAGES=1 pip install --no-index /dist/*.whl
ENTRYPOINT ["putlane", "run", "--"]
