name: macOS

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  contract:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.13"
      - run: uv sync --locked --compile-bytecode
      # The four tests that are left out need Linux's `setsid` and its way to follow daemons.
      - name: The sandbox's contract
        run: >-
          uv run pytest -m "not system"
          tests/sandbox/test_on_macos.py tests/sandbox/test_files.py tests/sandbox/test_processes.py
          tests/sandbox/test_search.py::test_search_works_on_every_backend
          tests/sandbox/test_tmp.py::test_a_later_box_finds_it
          tests/sandbox/test_protected.py::test_git_commits_in_every_layout
          tests/sandbox/test_confinement.py::test_outside_is_neither_read_nor_written
          tests/sandbox/test_confinement.py::test_boxes_do_not_share_their_temporary_folders
          -k "not (a_survivor_outlives or gone_waits or a_deadline_ends or caps_count)"
      - name: Recording and copies
        if: ${{ !cancelled() }}
        run: uv run pytest tests/workspace/test_macos.py
      - name: What Seatbelt denied
        if: ${{ failure() }}
        run: log show --last 20m --style compact --predicate 'sender == "Sandbox"' | tail -n 500
