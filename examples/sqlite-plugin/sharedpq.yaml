# Beside sharedpq, run `pip install --no-deps .` in this folder, and then `sharedpq run --config sharedpq.yaml`.
# Or install nothing: write `type: sharedpq_sqlite:Table`, and start the node with PYTHONPATH=. set.
sources:
  web:
    type: http
    listen: 127.0.0.1:8080
destinations:
  events:
    type: sqlite
    path: events.db
    concurrency: 1  # SQLite has one writer at a time.
