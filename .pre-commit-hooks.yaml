- id: detrain-check
  name: detrain-rewrite check
  description: Block a commit of instrumented files, or of their backups.
  entry: detrain-rewrite check --
  language: python
  # Python files, scripts with no suffix, and FILE.orig, FILE.orig0, ...
  files: '(\.pyw?|\.orig[0-9]*|(^|/)[^./]+)$'
  require_serial: true

- id: detrain-restore
  name: detrain-rewrite restore
  description: Take the inserted calls out of the staged files.
  entry: detrain-rewrite restore --hook
  language: python
  types: [python]
  require_serial: true

- id: detrain-instrument
  name: detrain-rewrite instrument
  description: Keep the staged training scripts instrumented.
  entry: detrain-rewrite instrument --hook
  language: python
  types: [python]
  require_serial: true
