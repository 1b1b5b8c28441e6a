"""The app that `test_operating.py` serves with four workers."""

import os

from flask import Flask
from prometheus_client import REGISTRY, generate_latest
from tidegate.flask import Limiter
from tidegate.prometheus import Collector

app = Flask(__name__)
limiter = Limiter(app=app, storage_uri=os.environ.get("LIMITS"))
REGISTRY.register(Collector(limiter))


@app.get("/login")
@limiter.limit("5/hour")
def login():
    return "welcome"


@app.get("/report")
@limiter.limit(lambda: "9/hour")
def report():
    """Only a worker that serves this knows its limit."""
    return "figures"


@app.get("/metrics")
def metrics():
    return generate_latest()


@app.after_request
def sign(response):
    response.headers["Worker"] = str(os.getpid())
    return response
