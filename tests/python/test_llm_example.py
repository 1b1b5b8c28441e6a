"""The example's client against its stand-in provider, over real HTTP."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from llm_client import mixed_tasks, run
from llm_server import Provider
from tidegate import ManualClock


def drive(tasks, **options):
    """Runs on a manual clock that the provider reads too, so load cannot change the figures."""
    clock = ManualClock()
    provider = Provider(clock=clock.now, **options)
    client = asyncio.run(run(provider, tasks, clock))
    assert sum(call.served for call in provider.calls) == tasks
    return provider, client


def refusals(provider):
    return [call.time for call in provider.calls if not call.served]


def overall_usage(provider):
    return provider.usage(0, provider.calls[-1].time)


def test_the_provider_enforces_both_limits_by_itself():
    clock = ManualClock()
    provider = Provider(requests=3, tokens=100, clock=clock.now)
    waits = [provider.charge(tokens) for tokens in (90, 20, 5, 5, 0)]
    assert waits == pytest.approx([0, 6, 0, 0, 20])
    clock.advance(30)
    assert provider.charge(50) == 0


@pytest.mark.parametrize(
    ("requests", "tokens"), [(600, 120_000), (400, 400_000)], ids=["tokens", "requests"]
)
def test_five_thousand_tasks_draw_no_429_and_use_95_percent_of_the_tighter_limit(requests, tokens):
    provider, _ = drive(5000, requests=requests, tokens=tokens)
    assert refusals(provider) == []
    assert 0.95 <= overall_usage(provider) <= 1.01


def test_settling_wins_back_overestimates():
    provider, _ = drive(2000, requests=1200, tokens=120_000, verbosity=0)
    estimated = sum(len(prompt.split()) + most for prompt, most in mixed_tasks(2000))
    unsettled = sum(call.tokens for call in provider.calls) / estimated
    assert refusals(provider) == []
    assert overall_usage(provider) > 0.9 > 0.7 > unsettled


def test_settling_charges_underestimates():
    provider, _ = drive(2000, requests=600, tokens=120_000, verbosity=2)
    assert refusals(provider) == []


def test_adaptive_follows_a_halved_capacity_down_and_climbs_back():
    start, end = 120, 720

    def capacity(now):
        return 0.5 if start <= now < end else 1

    provider, client = drive(6000, requests=600, tokens=120_000, capacity=capacity)
    assert start < min(refusals(provider)) and max(refusals(provider)) < end
    assert len(refusals(provider)) < 60
    assert 0.45 <= provider.usage(start + 120, end) <= 0.55
    assert provider.usage(end + 180, provider.calls[-1].time) >= 0.95
    assert client.limiter.rates() == ["150/15 seconds", "30000/15 seconds"]


def test_the_script_draws_no_429_in_real_time():
    script = Path(__file__).parents[2] / "examples" / "llm_client.py"
    command = [sys.executable, script, "--tasks", "1500", "--period", "0.5"]
    assert "1500 served and 0 refused" in subprocess.check_output(command, text=True)
