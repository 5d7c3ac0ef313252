# Tests on the real systems that `make platforms` can only emulate.
name: platforms

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  from-source:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --editable ".[test,hub,plot]"
      - run: python -m pytest -q -n auto

  build-wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: make wheels
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/*.whl

  from-the-wheel:
    needs: build-wheels
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, wheel: x86_64 }
          - { os: ubuntu-24.04-arm, wheel: aarch64 }
          - { os: macos-15, wheel: arm64 }
          - { os: windows-2025, wheel: win_amd64 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      # Without the package's own folder, the tests can import only the wheel.
      - uses: actions/checkout@v4
        with:
          sparse-checkout: tests
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - uses: actions/download-artifact@v4
        with:
          name: wheels
          path: dist
      - run: python -m pip install dist/*${{ matrix.wheel }}.whl pytest pytest-xdist
      - run: >-
          python -m pytest -q -n auto tests/ops/test_ops.py tests/serialization tests/utils
          tests/runtime/test_cpu_runtime.py tests/cli/test_processes.py
