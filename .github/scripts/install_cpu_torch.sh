#!/usr/bin/env bash
# The newest release, so that the nightly meets each new compiler when users do.
python -m pip install torch --index-url https://download.pytorch.org/whl/cpu
