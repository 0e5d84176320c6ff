name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  versions:
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.list.outputs.matrix }}
    steps:
      - uses: actions/checkout@v5
      - id: list
        run: |
          matrix=$(.ci/versions matrix)
          echo "matrix=$matrix" >>"$GITHUB_OUTPUT"

  test:
    name: Python ${{ matrix.python }}, torch ${{ matrix.torch || 'newest' }}
    needs: versions
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.versions.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: .ci/run ${TORCH:+"$TORCH"}
        env:
          TORCH: ${{ matrix.torch }}
          PIP_NO_CACHE_DIR: "1" # torch's wheels are several gigabytes, and the disk is small
