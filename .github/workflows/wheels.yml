name: Wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
    paths:
      - .github/workflows/wheels.yml
      - eagle3_gguf/kernels/**
      - pyproject.toml
      - scripts/check_wheel.py
      - setup.py
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  wheel:
    name: ${{ matrix.name }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: linux-x86_64, runner: ubuntu-24.04 }
          - { name: linux-aarch64, runner: ubuntu-24.04-arm }
          - { name: macos-arm64, runner: macos-15 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"  # not the one that builds the wheel, which abi3 allows
      - run: python -m pip install 'cibuildwheel>=3,<4'
      - run: python -m cibuildwheel --output-dir wheelhouse
      - name: Check that it holds every library
        run: python scripts/check_wheel.py wheelhouse/*.whl
      - name: Check that its kernels load and agree with llama.cpp's
        env:
          CMAKE_ARGS: -DLLAVA_BUILD=OFF -DGGML_METAL=OFF
        run: |
          python -m pip install wheelhouse/*.whl
          # -I keeps the checkout off the path.
          python -I -c 'from eagle3_gguf.kernels.selection import fastest_kernels; assert fastest_kernels()'
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.name }}
          path: wheelhouse/*.whl
          if-no-files-found: error
