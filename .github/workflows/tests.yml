name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: tests-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: bash .ci/run
        env:
          # PyPI's torch brings gigabytes of CUDA libraries to each environment; pip prefers +cpu.
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
      - run: ./dev pytest -n 2 --dist=worksteal --thorough -m thorough
      - run: ./dev --newest pytest --thorough -m thorough tests/extras
