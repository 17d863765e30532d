"""Logs each line of its input as JSON. The relay delivers the records, also if this program dies.

WEBHOOK=http://127.0.0.1:9000/ STORE=./pq sharedpq run --config relay.yaml
STORE=./pq python app.py
"""

import json
import logging
import os
import sys

import sharedpq


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {"time": record.created, "level": record.levelname, "logger": record.name}
        return json.dumps({**fields, "message": super().format(record)})


handler = sharedpq.LoggingHandler(os.environ["STORE"], "logs")
handler.setFormatter(JsonFormatter())
logging.basicConfig(level=logging.INFO, handlers=[handler])

for line in sys.stdin:
    logging.getLogger("app").info("%s", line.strip())
    # A record is only in memory until it is flushed, within a second. Flush by hand only where that is too long.
    handler.flush()
    print("in memory" if handler.pending else "stored", flush=True)
