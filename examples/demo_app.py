"""The app that `make demo` serves.

uvicorn demo_app:app --app-dir examples --workers 4
"""

import os

from fastapi import FastAPI
from tidegate.fastapi import Limiter

app = FastAPI()
limiter = Limiter(app=app)


@app.get("/")
@limiter.limit("100/hour")
async def hello():
    return {"worker": os.getpid()}


@app.get("/health")
async def health():
    return {"worker": os.getpid()}
