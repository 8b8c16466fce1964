#!/usr/bin/env bash
# Installs what a task needs into .venv, unless it is there already, and runs the task.
set -euo pipefail
cd "$(dirname "$0")"

usage() {
  cat >&2 <<'END'
usage: ./run.sh TASK [arguments]

  demo       check and time two formulas, and print their source
  test       run the tests; the arguments go to pytest
  lint       run ruff and mypy
  docs       build the manual into build/site
  notebooks  run the notebooks and save their outputs; with --check, only run them
  benchmark  measure, and add to benchmarks/results.jsonl
  report     rewrite the manual's tables from that file
  setup      only install; the arguments name further extras of pyproject.toml
END
  exit 2
}

task=${1:-}
shift || usage
case "$task" in
  demo | test | lint | benchmark | report) extras=(dev) ;;
  docs | notebooks) extras=(dev "$task") ;;
  setup) extras=(dev "$@") ;;
  *) usage ;;
esac

missing=()
for extra in "${extras[@]}"; do
  cmp -s pyproject.toml ".venv/installed-$extra.toml" || missing+=("$extra")
done

if ((${#missing[@]})); then
  requirements=(--editable ".[$(IFS=, && echo "${missing[*]}")]")
  if [[ ${missing[0]} == dev ]]; then
    "${PYTHON:-python3}" -m venv .venv
    # One torch for development, so that results compare. The package itself takes any from 2.11 on.
    requirements+=("torch==${TORCH_VERSION:-2.13.0}")
  fi
  echo "Installing into .venv: ${missing[*]}" >&2
  .venv/bin/python -m pip install --quiet "${requirements[@]}"
  for extra in "${missing[@]}"; do cp pyproject.toml ".venv/installed-$extra.toml"; done
fi

case "$task" in
  demo) .venv/bin/python -m lazyops.demo "$@" ;;
  test) .venv/bin/python -m pytest --quiet --numprocesses auto --maxprocesses 8 "$@" ;;
  lint) .venv/bin/ruff check . && .venv/bin/ruff format --check . && .venv/bin/mypy ;;
  docs) .venv/bin/python -m mkdocs build "$@" ;;
  notebooks) .venv/bin/python notebooks/run.py "$@" ;;
  benchmark) .venv/bin/python -m benchmarks "$@" ;;
  report) .venv/bin/python -m benchmarks.report "$@" ;;
esac
