# Builds the wheels of a release, installs each where there is no compiler, and attaches them to it.
name: release

on:
  release:
    types: [published]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    container: quay.io/pypa/manylinux_2_28_x86_64
    timeout-minutes: 120
    strategy:
      matrix:
        python: [cp311-cp311, cp312-cp312, cp313-cp313]
    env:
      PYTHON: /opt/python/${{ matrix.python }}/bin/python
      CUDACXX: /usr/local/cuda-12.9/bin/nvcc
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install nvcc
        run: |
          dnf config-manager --add-repo https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo
          dnf install -y cuda-nvcc-12-9 cuda-cudart-devel-12-9 cuda-cccl-12-9
      - run: make wheel
      - run: .ci/check-install dist/*.whl "$PYTHON" jax
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error

  attach:
    if: github.event_name == 'release'
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - run: gh release upload --repo "$GITHUB_REPOSITORY" "$GITHUB_REF_NAME" ./*.whl
        env:
          GH_TOKEN: ${{ github.token }}
