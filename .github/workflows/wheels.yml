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
      - scripts/check_installs.py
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
          - { name: windows-x86_64, runner: windows-2025 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 120
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        id: oldest
        with:
          python-version: "3.10"
      - uses: actions/setup-python@v6
        id: newest
        with:
          python-version: "3.14"
      - run: python -m pip install 'cibuildwheel>=3,<4' uv
      - run: python -m cibuildwheel --output-dir wheelhouse
      - name: Check that it holds every library
        run: python scripts/check_wheel.py wheelhouse/*.whl
      - name: Fetch the pinned engine
        run: |
          pin=$(grep -o 'llama-cpp-python==[0-9.]*' pyproject.toml)
          python -m pip download --no-deps --no-binary llama-cpp-python --dest engine "$pin"
          tar -xzf engine/*.tar.gz -C engine --strip-components 1
      - name: Build the engine, whose one wheel serves every Python
        run: python -m cibuildwheel engine --output-dir wheelhouse
        env:
          CIBW_BUILD: cp310-manylinux_x86_64 cp310-manylinux_aarch64 cp310-macosx_arm64 cp310-win_amd64
          # Without OpenMP, it needs no library that a system might lack.
          CIBW_ENVIRONMENT: CMAKE_ARGS="-DGGML_NATIVE=OFF -DGGML_OPENMP=OFF -DGGML_RPC=ON"
          CIBW_REPAIR_WHEEL_COMMAND: ""
          # Linux wheels get their tag from auditwheel, which must leave llama.cpp's libraries their names.
          CIBW_REPAIR_WHEEL_COMMAND_LINUX: >-
            auditwheel repair --exclude 'libggml*' --exclude 'libllama*' --exclude 'libmtmd*'
            -w {dest_dir} {wheel}
      - name: Check that each way of installing generates
        run: python scripts/check_installs.py wheelhouse "$OLDEST" "$NEWEST"
        env:
          OLDEST: ${{ steps.oldest.outputs.python-path }}
          NEWEST: ${{ steps.newest.outputs.python-path }}
          GGML_METAL_DEVICES: "0"
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.name }}
          path: wheelhouse/*.whl
          if-no-files-found: error
