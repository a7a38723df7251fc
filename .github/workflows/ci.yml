name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        stage: [lint, cuda, cpu, oldest, newest, installs]
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: |  # the last is the default
            3.10
            3.13
            3.11
      - run: .ci/run ${{ matrix.stage }}
        env:
          CPU_TORCH_INDEX: https://download.pytorch.org/whl/cpu
