"""The `RATELIMIT_*` keys of a Flask app's config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tidegate._web.binding import Binding
from tidegate._web.limiter import flag

_PREFIX = "RATELIMIT_"
_READ = ("APPLICATION", "DEFAULT", "ENABLED", "HEADERS_ENABLED", "KEY_PREFIX", "STORAGE_URI")
# Flask-Limiter's other keys, by how they start.
_REPLACEMENTS = {
    "APPLICATION_": "pass the option to limiter.shared_limit(...) on a blueprint",
    "DEFAULTS_": "pass the option to limiter.limit(...) on a blueprint",
    "FAIL_ON_FIRST_BREACH": "remove it, since a refused request spends nothing in any limit",
    "HEADER_": "the standard headers are sent, and RATELIMIT_HEADERS_ENABLED turns them off",
    "IN_MEMORY_FALLBACK": "use Limiter(on_store_error='local'), which is the default",
    "KEY_FUNC": "use Limiter(key_func=...)",
    "META": "count refusals in app.errorhandler(429), with a tidegate.Limiter",
    "ON_": "use app.errorhandler(429)",
    "REQUEST_IDENTIFIER": "use key_func, or limiter.shared_limit(...)",
    "STORAGE_OPTIONS": "put the options in RATELIMIT_STORAGE_URI",
    "STORAGE_URL": "use RATELIMIT_STORAGE_URI",
    "STRATEGY": "give a policy as the limit, such as tidegate.FixedWindow('100/hour')",
    "SWALLOW_ERRORS": "use Limiter(on_store_error='allow')",
}


class Config:
    """Applies the keys at `init_app`, and again at the first request if they have changed."""

    def __init__(self, config: Mapping[str, Any], binding: Binding) -> None:
        self._config = config
        self._binding = binding
        self._base = binding.settings
        self._applied: dict[str, Any] = {}
        self.apply()

    def apply(self) -> None:
        values = {
            key.removeprefix(_PREFIX): value
            for key, value in self._config.items()
            if str(key).startswith(_PREFIX) and value not in (None, "")
        }
        if values == self._applied:
            return
        for key in values.keys() - _READ:
            advice = next((it for start, it in _REPLACEMENTS.items() if key.startswith(start)), "")
            known = "the keys are " + ", ".join(_PREFIX + key for key in _READ)
            raise ValueError(f"{_PREFIX}{key} is not a setting of tidegate: {advice or known}")

        binding, base = self._binding, self._base
        limiter = binding.owner
        binding.settings = replace(
            base,
            default_limits=base.default_limits
            + limiter._general(_PREFIX + "DEFAULT", values.get("DEFAULT")),
            application_limits=base.application_limits
            + limiter._general(_PREFIX + "APPLICATION", values.get("APPLICATION")),
            storage_uri=limiter._settings.storage_uri
            or values.get("STORAGE_URI", base.storage_uri),
            key_prefix=base.key_prefix or values.get("KEY_PREFIX", ""),
            headers_enabled=flag(
                _PREFIX + "HEADERS_ENABLED", values.get("HEADERS_ENABLED", base.headers_enabled)
            ),
        )
        binding.opened.clear()
        if "ENABLED" in values and values["ENABLED"] != self._applied.get("ENABLED"):
            binding.enabled = flag(_PREFIX + "ENABLED", values["ENABLED"])
        self._applied = values
