name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  contract:
    runs-on: macos-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0  # The tests of the upgrade run the first release's code.
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -c requirements-dev.txt . pytest pytest-asyncio pytest-timeout pytest-xdist
      - run: forkback doctor
      - run: pytest -ra tests/drivers/test_contract.py tests/drivers/portable
