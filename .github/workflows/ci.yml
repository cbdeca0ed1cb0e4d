# Runs the tests and builds wheels. The wheels stay with the run: nothing is published.
name: Tests and wheels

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

jobs:
  test:
    name: ${{ matrix.envs }} on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {os: ubuntu-24.04, python: "3.11", envs: "lint,types,docs,py311,oldest,slow"}
          - {os: ubuntu-24.04, python: "3.12", envs: py312}
          - {os: ubuntu-24.04, python: "3.13", envs: py313}
          - {os: ubuntu-24.04, python: "3.14", envs: py314}
          - {os: ubuntu-24.04, python: "3.14t", envs: py314t}
          - {os: ubuntu-24.04-arm, python: "3.11", envs: py311}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make tox ENVS="$ENVS"
        env:
          ENVS: ${{ matrix.envs }}

  wheels:
    name: Wheels on ${{ matrix.os }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install "pip>=25.1" && python -m pip install --group wheels
      # pyproject.toml says which wheels to build, and how each is tested.
      - run: python -m cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v5
        with:
          name: wheels-${{ matrix.os }}
          path: dist/*.whl
          if-no-files-found: error
