name: Pull request

on:
  pull_request:

permissions: {}

concurrency:
  group: quick-${{ github.ref }}
  cancel-in-progress: true

jobs:
  quick:
    uses: ./.github/workflows/accuracy.yml
    permissions:
      actions: read
      contents: read
    with:
      name: quick
      device: cpu
      suites: huggingface_quick
      dtypes: bfloat16
      setup: .github/scripts/install_cpu_torch.sh
      timeout-minutes: 20
      job-timeout-minutes: 30
