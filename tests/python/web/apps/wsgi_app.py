import os

from flask import Flask
from tidegate.flask import Limiter

app = Flask(__name__)
limiter = Limiter(app=app, storage_uri=os.environ.get("STORAGE_URI"))


@app.get("/")
@limiter.limit("5/hour")
def limited():
    return ""


@app.get("/free")
def free():
    return ""


@app.after_request
def name_the_worker(response):
    response.headers["X-Worker"] = os.getpid()
    return response
