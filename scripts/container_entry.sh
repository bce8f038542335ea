#!/bin/sh
# The image's entry point. One image is a pipeline's step, Beam's worker, and Vertex AI's serving container.
set -eu
case "${1:-}" in
    "") [ -n "${AIP_HTTP_PORT:-}" ] && exec maskline serve || exec maskline --help ;;
    --*) exec "${BEAM_BOOT:-/opt/apache/beam/boot}" "$@" ;;  # Beam's runners give only options
    *) exec "$@" ;;
esac
