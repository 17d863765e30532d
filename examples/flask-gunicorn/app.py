"""Web workers that only put. `consumer.py` drains them all.

pip install flask gunicorn
STORE=./pq gunicorn --preload --workers 4 app:app
curl -H 'Content-Type: application/json' -d '{"page": "/"}' http://127.0.0.1:8000/clicks
"""

import os

import flask

import sharedpq

app = flask.Flask(__name__)
# This is opened before gunicorn forks. It has no id of our choice, so each worker opens it again under one of its own.
clicks = sharedpq.open(os.environ["STORE"]).queue("clicks")


@app.post("/clicks")
def click() -> tuple[str, int]:
    try:
        clicks.put(flask.request.get_json(), timeout=5)
    except sharedpq.Error:
        return "the click cannot be stored now\n", 503
    return "", 202
