name: wheels

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
      - run: pipx run cibuildwheel --output-dir dist
        env:
          # The wheel for 3.11 uses the stable ABI, so it serves every later Python too.
          CIBW_BUILD: cp310-manylinux_x86_64 cp311-manylinux_x86_64
          # The kernels' build is optional, so a wheel without them would otherwise pass.
          CIBW_TEST_COMMAND: python -I -c "import neuron_loader.native._kernels" && neuron-prep --version
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist/*.whl
