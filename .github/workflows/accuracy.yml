# The reusable workflow: see docs/ci.md. Inputs reach a shell only as environment variables.
name: Accuracy

on:
  workflow_call:
    inputs:
      device:
        description: The device to test, such as cpu, cuda or xpu. A job without it fails.
        type: string
        required: true
      name:
        description: Tells apart several calls in one repository. The default is the device.
        type: string
        default: ""
      suites:
        description: A comma list of suites, by name or by path.
        type: string
        default: huggingface
      dtypes:
        description: A comma list, or all.
        type: string
        default: all
      modes:
        description: A comma list, or all.
        type: string
        default: all
      variants:
        description: A comma list, or all. The variant none is plain torch.compile.
        type: string
        default: none
      shards:
        description: The number of jobs for each suite, dtype, mode and variant.
        type: number
        default: 1
      runs-on:
        description: The runners of the matrix, as JSON.
        type: string
        default: '"ubuntu-24.04"'
      container:
        description: The image that the matrix runs in. Empty uses the runner itself.
        type: string
        default: ""
      container-options:
        description: For docker create, such as --gpus all or --device /dev/dri.
        type: string
        default: ""
      python-version:
        description: The Python to set up for the matrix. Empty keeps the runner's own.
        type: string
        default: "3.12"
      setup:
        description: A bash script in the calling repository that installs torch.
        type: string
        default: ""
      baseline:
        description: A baseline file or folder in the calling repository.
        type: string
        default: ""
      arguments:
        description: More arguments for pytest, one to a line, without quotes.
        type: string
        default: ""
      timeout-minutes:
        description: The limit for one job's cases. What has finished by then is still reported.
        type: number
        default: 330
      job-timeout-minutes:
        description: The limit for a whole job of the matrix, with its setup and its uploads.
        type: number
        default: 360
    secrets:
      HF_TOKEN:
        description: For gated models on the Hugging Face Hub.
        required: false
      SETUP_TOKEN:
        description: For the setup script alone, such as a private package index's.
        required: false

permissions: {}

defaults:
  run:
    shell: bash

jobs:
  plan:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: read
    outputs:
      name: ${{ steps.plan.outputs.name }}
      matrix: ${{ steps.plan.outputs.matrix }}
      parts: ${{ steps.plan.outputs.parts }}
    steps:
      - uses: actions/checkout@v6
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          path: .e2e-accuracy
          persist-credentials: false
      - name: Plan the matrix
        id: plan
        env:
          PYTHONPATH: .e2e-accuracy
          NAME: ${{ inputs.name }}
          DEVICE: ${{ inputs.device }}
          SUITES: ${{ inputs.suites }}
          DTYPES: ${{ inputs.dtypes }}
          MODES: ${{ inputs.modes }}
          VARIANTS: ${{ inputs.variants }}
          SHARDS: ${{ inputs.shards }}
          MINUTES: ${{ inputs.timeout-minutes }}
          JOB_MINUTES: ${{ inputs.job-timeout-minutes }}
        run: python3 .e2e-accuracy/.github/scripts/plan_matrix.py >> "$GITHUB_OUTPUT"

  check:
    name: ${{ matrix.part }}
    needs: plan
    runs-on: ${{ fromJSON(inputs.runs-on) }}
    container:
      image: ${{ inputs.container }}
      options: ${{ inputs.container-options }}
    timeout-minutes: ${{ inputs.job-timeout-minutes }}
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/checkout@v6
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          path: .e2e-accuracy
          persist-credentials: false
      - uses: actions/setup-python@v6
        if: inputs.python-version != ''
        with:
          python-version: ${{ inputs.python-version }}
      - name: Set up torch
        if: inputs.setup != ''
        env:
          SETUP: ${{ inputs.setup }}
          SETUP_TOKEN: ${{ secrets.SETUP_TOKEN }}
        run: bash -e -- "$SETUP"
      - name: Install the plugin
        run: python -m pip install ./.e2e-accuracy
      - name: Check the models
        id: cases
        timeout-minutes: ${{ inputs.timeout-minutes }}
        env:
          PART: ${{ matrix.part }}
          SUITE: ${{ matrix.suite }}
          DTYPE: ${{ matrix.dtype }}
          MODE: ${{ matrix.mode }}
          VARIANT: ${{ matrix.variant }}
          SHARD: ${{ matrix.shard }}
          DEVICE: ${{ inputs.device }}
          BASELINE: ${{ inputs.baseline }}
          ARGUMENTS: ${{ inputs.arguments }}
          GIVEN_HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: |
          # Without the secret, a runner's own token stays.
          [[ -z $GIVEN_HF_TOKEN ]] || export HF_TOKEN=$GIVEN_HF_TOKEN
          mapfile -t arguments < <(grep '\S' <<< "$ARGUMENTS")
          # A line that a model prints must not be taken for a workflow command.
          token=$(python -c 'import secrets; print(secrets.token_hex())')
          echo "::stop-commands::$token"
          trap 'echo "::$token::"' EXIT
          set -m  # Or a command in the background ignores SIGINT.
          python -m pytest "${arguments[@]}" ${BASELINE:+"--e2e-expected=$BASELINE"} \
            --e2e-suite="$SUITE" --e2e-dtype="$DTYPE" --e2e-mode="$MODE" --e2e-variant="$VARIANT" \
            --e2e-shard="$SHARD" --e2e-device="$DEVICE" --e2e-meta="commit=$GITHUB_SHA" \
            --e2e-json="e2e-parts/$PART.json" --e2e-artifacts=e2e-artifacts < /dev/null &
          # At the time limit, or on a cancellation, GitHub signals this shell alone.
          trap 'kill -TERM $!; wait $!' INT TERM
          # 5 is an empty shard. The first is empty only if all are, and then it fails.
          wait $! || [[ $? == 5 && $SHARD != 1/* ]]
      # If the checkout failed, a self-hosted runner still holds an earlier run's files.
      - uses: actions/upload-artifact@v7
        if: always() && steps.cases.outcome != 'skipped'
        with:
          name: ${{ needs.plan.outputs.name }}.part.${{ matrix.part }}
          path: e2e-parts
          if-no-files-found: error
          overwrite: true
          retention-days: 7
      - uses: actions/upload-artifact@v7
        if: always() && steps.cases.outcome != 'skipped'
        with:
          name: ${{ needs.plan.outputs.name }}.evidence.${{ matrix.part }}
          path: e2e-artifacts
          if-no-files-found: ignore
          overwrite: true
          retention-days: 7

  report:
    needs: [plan, check]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    permissions:
      actions: read
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          repository: ${{ job.workflow_repository }}
          ref: ${{ job.workflow_sha }}
          path: .e2e-accuracy
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install the commands, without torch
        run: python -m pip install --no-deps ./.e2e-accuracy msgspec
      - uses: actions/download-artifact@v8
        with:
          pattern: ${{ needs.plan.outputs.name }}.part.*
          merge-multiple: true
          path: parts
      - name: Require results from every job
        # `merge` finds a missing shard, but cannot know of a category that is missing whole.
        env:
          PARTS: ${{ needs.plan.outputs.parts }}
        run: |
          status=0
          for part in $PARTS; do
            if [[ ! -s "parts/$part.json" ]]; then
              echo "::error title=Lost job::$part uploaded no results"
              echo "- **Lost job:** \`$part\` uploaded no results" >> "$GITHUB_STEP_SUMMARY"
              status=1
            fi
          done
          exit "$status"
      - name: Merge
        if: ${{ !cancelled() }}
        run: e2e-accuracy merge parts/*.json -o report/results.json --csv report/csv
      - name: Find the previous run
        id: previous
        if: ${{ !cancelled() }}
        env:
          GH_TOKEN: ${{ github.token }}
          ARTIFACT: ${{ needs.plan.outputs.name }}.results
        run: |
          gh api "repos/$GITHUB_REPOSITORY/actions/artifacts?name=$ARTIFACT&per_page=100" |
            python .e2e-accuracy/.github/scripts/previous_run.py >> "$GITHUB_OUTPUT"
      - uses: actions/download-artifact@v8
        if: ${{ !cancelled() && steps.previous.outputs.run != '' }}
        with:
          name: ${{ needs.plan.outputs.name }}.results
          run-id: ${{ steps.previous.outputs.run }}
          github-token: ${{ github.token }}
          path: previous
      - name: Compare with the previous run
        if: ${{ !cancelled() }}
        run: |
          if [[ -f previous/results.json ]]; then
            e2e-accuracy compare previous/results.json report/results.json \
              --markdown --github-annotations >> "$GITHUB_STEP_SUMMARY"
          else
            echo "There is no previous run to compare with." >> "$GITHUB_STEP_SUMMARY"
            e2e-accuracy report report/results.json --github-annotations
          fi
      - name: Write the reports
        if: ${{ !cancelled() }}
        run: |
          e2e-accuracy report report/results.json --html report/report.html \
            --junit report/junit.xml --markdown >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/download-artifact@v8
        if: ${{ !cancelled() }}
        with:
          pattern: ${{ needs.plan.outputs.name }}.evidence.*
          merge-multiple: true
          path: report/e2e-artifacts
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: ${{ needs.plan.outputs.name }}.report
          path: report
          if-no-files-found: error
          overwrite: true
      # On its own too, so that the next run need not download the evidence.
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() }}
        with:
          name: ${{ needs.plan.outputs.name }}.results
          path: report/results.json
          if-no-files-found: error
          overwrite: true
