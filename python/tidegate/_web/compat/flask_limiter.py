"""Flask-Limiter's `RATELIMIT_*` config keys, and advice on the options that tidegate lacks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tidegate._web.compat.arguments import Several

_PREFIX = "RATELIMIT_"
_OPTIONS = ("PER_METHOD", "EXEMPT_WHEN", "DEDUCT_WHEN", "COST")
# The argument that each key stands for.
_ARGUMENTS = {
    "DEFAULT": "default_limits",
    "APPLICATION": "application_limits",
    "ENABLED": "enabled",
    "HEADERS_ENABLED": "headers_enabled",
    "KEY_FUNC": "key_func",
    "KEY_PREFIX": "key_prefix",
    "STORAGE_URI": "storage_uri",
    "STORAGE_URL": "storage_uri",
    "STORAGE_OPTIONS": "storage_options",
    "STRATEGY": "strategy",
    "SWALLOW_ERRORS": "swallow_errors",
    "IN_MEMORY_FALLBACK": "in_memory_fallback",
    "IN_MEMORY_FALLBACK_ENABLED": "in_memory_fallback_enabled",
    "ON_BREACH_CALLBACK": "on_breach",
    **{f"DEFAULTS_{it}": f"default_limits_{it.lower()}" for it in _OPTIONS},
    **{f"APPLICATION_{it}": f"application_limits_{it.lower()}" for it in _OPTIONS},
}
# By how the name of an argument or key starts.
_REPLACEMENTS = {
    "auto_check": "remove it, and put limiter.limit(...) where the app calls limiter.check()",
    "fail_on_first_breach": "remove it, since every limit is asked and a refusal spends nothing",
    "flags": "remove it, since exempt covers nested blueprints and all limits further out",
    "header_": "the standard headers are sent; set others from limiter.current_limit",
    "meta": "use Limiter(ban=tidegate.Ban('15m', after='10/hour'))",
    "on_meta_breach": "use on_breach",
    "request_identifier": "use key_func, or limiter.shared_limit(...)",
    "retry_after": "Retry-After is in seconds; for a date, set it in app.errorhandler(429)",
}
_AS_OPTIONS = "call limiter.limit(...) or limiter.shared_limit(...) with its options"
NAMES = {
    **dict.fromkeys(["ApplicationLimit", "Limit", "RouteLimit"], _AS_OPTIONS),
    **dict.fromkeys(["HEADERS", "HeaderNames"], _REPLACEMENTS["header_"]),
    "ExemptionScope": _REPLACEMENTS["flags"],
    "MetaLimit": _REPLACEMENTS["meta"],
    "get_ipaddr": "use get_remote_address, with Limiter(trusted_proxies=...)",
}


def advice(name: str) -> str | None:
    return next((it for start, it in _REPLACEMENTS.items() if name.startswith(start)), None)


def read_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `RATELIMIT_*` keys that are set, without the prefix."""
    return {
        key.removeprefix(_PREFIX): value
        for key, value in config.items()
        if str(key).startswith(_PREFIX) and value not in (None, "")
    }


def merge(arguments: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """The limiter's arguments, with an app's config applied."""
    for key in sorted(values.keys() - _ARGUMENTS.keys()):
        known = f"if it is the app's own, rename it to APP_{_PREFIX}{key}. The keys are "
        known += ", ".join(_PREFIX + key for key in _ARGUMENTS)
        raise ValueError(
            f"{_PREFIX}{key} is not a setting of tidegate: {advice(key.lower()) or known}"
        )
    merged = dict(arguments)
    for key, name in _ARGUMENTS.items():
        if key not in values:
            continue
        if key in ("DEFAULT", "APPLICATION"):
            merged[name] = Several([merged.get(name), values[key]])
        elif key in ("ENABLED", "HEADERS_ENABLED") or merged.get(name) in (None, ""):
            merged[name] = values[key]
    return merged
