import re
import runpy
import subprocess
import sys
from pathlib import Path

from sites import FastAPISite

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_the_fastapi_demo_admits_exactly_its_limit_and_shows_a_refusal():
    demo = subprocess.run([sys.executable, EXAMPLES / "demo.py"], capture_output=True, text=True)
    assert (demo.returncode, demo.stderr) == (0, "")
    by_worker = re.findall(r"worker \d+ +admitted +(\d+)", demo.stdout)
    assert (len(by_worker), sum(map(int, by_worker))) == (4, 100)
    assert "HTTP/1.1 429 Too Many Requests" in demo.stdout
    assert '"violated-policies":["100/hour"]' in demo.stdout


def test_the_flask_login_form_counts_wrong_passwords_by_address_and_account():
    client = runpy.run_path(EXAMPLES / "login_form.py")["create_app"]().test_client()

    def attempt(name, password, host=1):
        form, peer = {"name": name, "password": password}, {"REMOTE_ADDR": f"192.0.2.{host}"}
        return client.post("/login", data=form, environ_base=peer)

    assert [attempt("Ada", "correct horse").status_code for _ in range(6)] == [200] * 6
    assert [attempt("bob", "guess").status_code for _ in range(6)] == [401] * 5 + [429]
    assert "Try again in" in attempt("ada", "correct horse").text
    assert client.get("/login").status_code == 200
    others = [attempt(" BOB", "guess", host).status_code for host in range(2, 20)]
    assert others == [401] * 15 + [429] * 3


def test_the_fastapi_service_enforces_plans_tenants_the_whole_and_its_block_list():
    site = FastAPISite()
    site.app = runpy.run_path(EXAMPLES / "api_plans.py")["app"]

    def admitted(name, count, path="/v1/search", **options):
        return site.admitted(count, path, headers={"X-API-Key": f"{name}-key"}, **options)

    assert admitted("ada", 3, "/v1/reports", method="POST") == 2
    assert admitted("ada", 12) == 8
    assert admitted("bob", 1, peer="203.0.113.7") == 0
    # Their plan, the rest of their tenant's 150, their plan, and the rest of the service's 300.
    assert [admitted(name, 102) for name in ("bob", "cyd", "dee", "eve")] == [100, 40, 100, 50]
    assert site.admitted(1, "/health", peer="203.0.113.7") == 1
    assert site.get("/v1/search", headers={"X-API-Key": "guess"}).status_code == 401
