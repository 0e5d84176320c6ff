name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # These take their Pythons from cibuildwheel's list, so no wheel is built for an untested one.
  tests:
    uses: ./.github/workflows/tests.yml

  wheels:
    needs: tests
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - run: pipx run --spec 'cibuildwheel>=3,<4' cibuildwheel --output-dir wheelhouse
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: wheelhouse/*.whl
          if-no-files-found: error
