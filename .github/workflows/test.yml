name: test

on:
  push:
    branches: [main]
  pull_request:
  # A new release of a library may move a hook while nothing changes here.
  schedule:
    - cron: "17 5 * * 1"

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: >-
          ${{ fromJSON(github.event_name == 'schedule' && '["test-newest"]'
          || '["test", "test-slow", "test-oldest", "test-newest"]') }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            constraints*.txt
      - run: make ${{ matrix.target }}
