name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

env:
  # llama.cpp is compiled for the runner's own CPU, and the next runner may have another. So no build is cached.
  PIP_NO_CACHE_DIR: "1"

jobs:
  linux:
    runs-on: ubuntu-24.04
    # The emulated kernels' tests are written for Debian 12's SIMDe, QEMU and cross-compiler.
    container: python:3.11-bookworm
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/huggingface/hub
            ~/.cache/eagle3-gguf-dev/*/models
          key: models-${{ runner.os }}-${{ hashFiles('eagle3_gguf/models/known.py', 'eagle3_gguf/process/pin.py', 'tests/project/test_real_models.py') }}
      - name: Install micromamba, with which .ci/run fetches actionlint
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: .ci/run

  other-systems:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: macos, runner: macos-15 }
          - { name: windows, runner: windows-2025 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 150
    env:
      CMAKE_ARGS: -DGGML_RPC=ON
      # With Metal, every model would be offloaded, and the tests of the CPU kernels would have none to test.
      # llama-cpp-python builds it on every Mac, whatever CMAKE_ARGS says, so its devices are hidden.
      GGML_METAL_DEVICES: "0"
      OMP_WAIT_POLICY: passive
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/huggingface/hub
            ~/.cache/eagle3-gguf-dev/*/models
          key: models-${{ runner.os }}-${{ hashFiles('eagle3_gguf/models/known.py', 'eagle3_gguf/process/pin.py', 'tests/project/test_real_models.py') }}
      - run: python -m pip install --editable '.[test]'
        env:
          CMAKE_TOOLCHAIN_FILE: ${{ github.workspace }}/llama-only.cmake
      - run: python scripts/llama_source.py --server
      - name: Check that the tests will run on the CPU
        run: python -c "from eagle3_gguf.llama.devices import local_gpus; assert not local_gpus(), local_gpus()"
      - name: Run the first tier of tests
        run: python -m pytest --numprocesses 2 --dist loadfile -m "not slow"
      - name: Run the second tier
        run: python -m pytest --numprocesses 2 --dist loadfile -m slow

  metal:
    runs-on: macos-15
    timeout-minutes: 60
    env:
      CMAKE_ARGS: -DGGML_METAL=ON
      CMAKE_TOOLCHAIN_FILE: ${{ github.workspace }}/llama-only.cmake
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install --editable '.[torch]'
      - run: python scripts/device_check.py --require-gpu

  vulkan:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Install micromamba, with which the script fetches Vulkan and Mesa's software driver
        uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq --no-install-recommends glslc
      - run: python -m pip install --editable '.[torch]'
        env:
          CMAKE_TOOLCHAIN_FILE: ${{ github.workspace }}/llama-only.cmake
      - run: scripts/vulkan_check
