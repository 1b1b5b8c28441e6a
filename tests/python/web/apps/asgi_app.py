import os

from fastapi import FastAPI
from tidegate.fastapi import Limiter

app = FastAPI()
limiter = Limiter(app=app, storage_uri=os.environ.get("STORAGE_URI"))


@app.get("/")
@limiter.limit("5/hour")
async def limited(): ...


@app.get("/free")
async def free(): ...


@app.middleware("http")
async def name_the_worker(request, call_next):
    response = await call_next(request)
    response.headers["X-Worker"] = str(os.getpid())
    return response
