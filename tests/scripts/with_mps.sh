#!/bin/sh
# Runs a command under a private MPS daemon, and stops the daemon afterwards.
folder=$(mktemp -d) || exit
export CUDA_MPS_PIPE_DIRECTORY="$folder" CUDA_MPS_LOG_DIRECTORY="$folder"
trap 'echo quit -t 5 | timeout 30 nvidia-cuda-mps-control; rm -rf "$folder"' EXIT
trap 'exit 130' INT TERM
nvidia-cuda-mps-control -d && "$@"
