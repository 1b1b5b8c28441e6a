"""A pool of processes that crawls two local sites, and is polite to each.

    python examples/crawler.py

The limiter is pickled into the pool with every task, and all its copies spend one budget for each
host. So more processes never make a site busier, and each site has a pace of its own.
"""

from __future__ import annotations

import re
import threading
import time
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from multiprocessing import get_context
from urllib.parse import urljoin, urlsplit
from urllib.request import ProxyHandler, build_opener

from tidegate import LeakyBucket, Limiter

PAGES = 15


def fetch(polite: Limiter, url: str) -> list[str]:
    """Waits for the host's turn, then returns the links on one page."""
    polite.acquire(urlsplit(url).netloc)
    # The sites are local, so any proxy in the environment is left out.
    with build_opener(ProxyHandler({})).open(url, timeout=30) as response:
        page = response.read().decode()
    return [urljoin(url, link) for link in re.findall(r'href="([^"]+)"', page)]


def crawl(roots: list[str]) -> None:
    """Fetches every page that can be reached from `roots`, once."""
    polite = Limiter(LeakyBucket("10/second"), storage_uri="shm://crawler", name="per-host")
    seen, frontier = set(roots), roots
    with get_context("spawn").Pool(4) as pool:
        while frontier:
            pages = pool.map(partial(fetch, polite), frontier, chunksize=1)
            links = {link for page in pages for link in page} - seen
            seen |= links
            # Ordering by path takes the hosts in turn.
            frontier = sorted(links, key=lambda link: urlsplit(link).path)


class Site(HTTPServer):
    """A tree of pages on loopback, which notes when each was asked for."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Page)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.visits: list[float] = []


class Page(BaseHTTPRequestHandler):
    server: Site

    def do_GET(self) -> None:
        self.server.visits.append(time.monotonic())
        number = int(self.path[1:])
        children = range(number * 4 + 1, min(number * 4 + 5, PAGES))
        self.send_response(200)
        self.end_headers()
        self.wfile.write("".join(f'<a href="/{child}">more</a>' for child in children).encode())

    def log_message(self, format: str, *args: object) -> None:
        """Keeps the report below readable."""


def main() -> None:
    with ExitStack() as stack:
        sites = [stack.enter_context(Site()) for _ in range(2)]
        for site in sites:
            threading.Thread(target=site.serve_forever).start()
            stack.callback(site.shutdown)
        start = time.monotonic()
        crawl([f"{site.url}/0" for site in sites])
    for site in sites:
        times = " ".join(f"{visit - start:.2f}" for visit in site.visits)
        print(f"{site.url} served {len(site.visits)} pages, at seconds {times}")


if __name__ == "__main__":
    main()
