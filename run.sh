#!/usr/bin/env bash
# Sets up .venv if need be, then runs one task: demo, test, lint, benchmark, report or setup.
set -euo pipefail
cd "$(dirname "$0")"

case "${1:-}" in
  demo | test | lint | benchmark | report | setup) task=$1 && shift ;;
  *) echo "usage: ./run.sh demo|test|lint|benchmark|report|setup [arguments]" >&2 && exit 2 ;;
esac

if ! cmp -s pyproject.toml .venv/installed.toml; then
  "${PYTHON:-python3}" -m venv .venv
  # One torch for development, so that results compare. The package itself takes any from 2.11 on.
  .venv/bin/python -m pip install --quiet "torch==${TORCH_VERSION:-2.13.0}" --editable ".[dev]"
  cp pyproject.toml .venv/installed.toml
fi

case "$task" in
  benchmark | report) .venv/bin/python -m pip install --quiet --editable ".[benchmarks]" ;;
esac

case "$task" in
  demo) .venv/bin/python -m lazyops.demo "$@" ;;
  test) .venv/bin/python -m pytest --quiet --numprocesses auto --maxprocesses 8 "$@" ;;
  lint) .venv/bin/ruff check . && .venv/bin/ruff format --check . && .venv/bin/mypy ;;
  benchmark) .venv/bin/python -m benchmarks "$@" ;;
  report) .venv/bin/python -m benchmarks.report "$@" ;;
esac
