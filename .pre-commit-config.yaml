# The tools come from the `test` extra, so they are the ones that `.ci/run` uses.
repos:
  - repo: local
    hooks:
      - {id: ruff-check, name: ruff check, entry: ruff check --fix, language: system, types: [python]}
      - {id: ruff-format, name: ruff format, entry: ruff format, language: system, types: [python]}
      - {id: cython-lint, name: cython-lint, entry: cython-lint, language: system, types: [cython]}
