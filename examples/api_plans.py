"""An API with free and paid plans, a block list, and limits for each user, each tenant and all.

uvicorn api_plans:app --app-dir examples --workers 4
curl -i -H "X-API-Key: ada-key" http://127.0.0.1:8000/v1/search?q=tide
"""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request
from fastapi.security import APIKeyHeader
from tidegate.fastapi import Limiter, get_remote_address


@dataclass
class User:
    name: str
    tenant: str
    plan: str


USERS = {
    "ada-key": User("ada", "acme", "free"),
    "bob-key": User("bob", "acme", "paid"),
    "cyd-key": User("cyd", "acme", "paid"),
    "dee-key": User("dee", "initech", "paid"),
    "eve-key": User("eve", "globex", "paid"),
}
PLANS = {"free": "10/minute; 100/day", "paid": "100/minute"}
BLOCKED = {"203.0.113.7"}


def block_list(request: Request):
    return "0/second" if get_remote_address(request) in BLOCKED else None


async def authenticate(
    request: Request, key: Annotated[str, Depends(APIKeyHeader(name="X-API-Key"))]
):
    if key not in USERS:
        raise HTTPException(401, "Unknown API key.")
    request.state.user = USERS[key]


def plan(request: Request):
    return PLANS[request.state.user.plan]


def user(request: Request):
    return request.state.user.name


def tenant(request: Request):
    return request.state.user.tenant


app = FastAPI()
# These count by address and come before authentication, so they also bound the guessing of keys.
limiter = Limiter(app=app, application_limits=[block_list, "1000/minute"])

# These have callbacks, so they come after it. A request spends from all three or from none.
api = APIRouter(prefix="/v1", dependencies=[Depends(authenticate)])
limiter.shared_limit(plan, "user", key_func=user)(api)
limiter.shared_limit("150/minute", "tenant", key_func=tenant)(api)
limiter.shared_limit("300/minute", "service", key_func=lambda: "everyone")(api)


@api.get("/search")
async def search(q: str = ""):
    return {"query": q, "results": []}


@api.post("/reports")
@limiter.limit("2/hour", key_func=user, override_defaults=False)
async def report():
    return {"queued": True}


@app.get("/health")
@limiter.exempt
async def health():
    return {"healthy": True}


app.include_router(api)
