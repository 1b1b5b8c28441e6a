"""The limits behave the same on a real Redis, where deciding takes another path."""

import functools
import secrets

import pytest
from redis_servers import Server
from test_limits import (  # noqa: F401
    test_a_callable_picks_the_plan_or_no_limit,
    test_a_limit_admits_its_count_for_each_client_and_period,
    test_a_refusal_spends_nothing_in_any_limit_or_key,
    test_a_request_that_another_limit_refuses_does_not_wait,
    test_a_timeout_delays_a_request_that_can_be_served_in_time,
    test_a_wait_that_fails_refunds_the_other_limits,
    test_deduct_when_gives_back_what_it_does_not_count,
    test_parallel_guesses_cannot_slip_past_deduct_when,
    test_racing_requests_spend_all_or_nothing,
    test_reset_forgets_all_spending,
)


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


@pytest.fixture
def make_site(make_site, server):
    return functools.partial(
        make_site, storage_uri=server.uri, key_prefix=secrets.token_hex(8), on_store_error="raise"
    )
