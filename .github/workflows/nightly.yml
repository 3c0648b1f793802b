name: Nightly

on:
  schedule:
    - cron: "23 1 * * *"
  workflow_dispatch:

permissions: {}

jobs:
  cpu:
    uses: ./.github/workflows/accuracy.yml
    permissions:
      actions: read
      contents: read
    with:
      device: cpu
      shards: 2
      setup: .github/scripts/install_cpu_torch.sh
