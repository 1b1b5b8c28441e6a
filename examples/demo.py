"""Serves demo_app.py with four workers, and sends it 1,000 requests at "100/hour"."""

import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

WORKERS, REQUESTS, LIMIT = 4, 1000, 100


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    try:
        connection.request("GET", path)
        response = connection.getresponse()
        return response, response.read().decode()
    finally:
        connection.close()


def get_many(port, path, count):
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(lambda _: get(port, path), range(count)))


def wait_for_workers(server, port, workers):
    deadline = time.monotonic() + 90
    while len(workers) < WORKERS:
        if server.poll() is not None or time.monotonic() > deadline:
            sys.exit(f"Only {len(workers)} of {WORKERS} workers started.")
        try:
            workers |= {json.loads(body)["worker"] for _, body in get_many(port, "/health", 32)}
        except ConnectionError:
            time.sleep(0.1)


def main():
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    options = f"demo_app:app --host 127.0.0.1 --port {port} --workers {WORKERS}"
    print(f'uvicorn {options}\n{REQUESTS:,} requests to @limiter.limit("{LIMIT}/hour")\n')
    options += " --log-level warning --timeout-worker-healthcheck 60"
    command = [sys.executable, "-m", "uvicorn", *options.split()]
    workers = set()
    with subprocess.Popen(command, cwd=Path(__file__).parent) as server:
        try:
            wait_for_workers(server, port, workers)
            replies = get_many(port, "/", REQUESTS)
        finally:
            server.terminate()
            if os.name == "nt":  # There the server is killed before it can stop its workers.
                server.wait()
                for worker in workers:
                    os.kill(worker, signal.SIGTERM)

    admitted = Counter(json.loads(body)["worker"] for it, body in replies if it.status == 200)
    refusals = [(response, body) for response, body in replies if response.status == 429]
    for worker in sorted(workers):
        print(f"  worker {worker:<8} admitted {admitted[worker]:3}")
    print(f"  {'in all':15} admitted {admitted.total():3}, refused {len(refusals)}\n")
    if (admitted.total(), len(refusals)) != (LIMIT, REQUESTS - LIMIT):
        sys.exit(f"Exactly {LIMIT} should have been admitted, and the rest refused.")

    response, body = refusals[-1]
    print(f"HTTP/1.1 {response.status} {response.reason}")
    for name, value in response.getheaders():
        print(f"{name}: {value}")
    print(f"\n{body}")


if __name__ == "__main__":
    main()
