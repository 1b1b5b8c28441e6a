"""A web limiter's arguments, checked."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypedDict

from tidegate._native import Ban, Limiter, ManualClock, _Clients
from tidegate._types import CredentialProvider
from tidegate._web.compat import arguments as compat
from tidegate._web.rules import Callback, Dialect, Limits, Rule, Strategy, declare, flag, naming

OnStoreError: TypeAlias = Literal["local", "allow", "deny", "raise"]


class CommonArguments(TypedDict, total=False):
    """The keywords of every web limiter, and of the plain middleware."""

    storage_uri: str | None
    key_prefix: str
    trusted_proxies: int | str | Iterable[object] | None
    client_header: str | None
    ipv4_prefix: int
    ipv6_prefix: int
    on_store_error: OnStoreError
    credential_provider: CredentialProvider | None
    headers_enabled: bool
    enabled: bool
    max_memory: int
    clock: ManualClock | None
    ban: Ban | None
    dry_run: bool
    on_refused: Callable[[Any], object] | None
    record_keys: bool


class Arguments(CommonArguments, compat.Arguments, total=False):
    """The keywords of a framework's `Limiter`."""

    default_limits: Limits | None
    application_limits: Limits | None
    on_breach: Callable[[Any], object] | None


@dataclass(frozen=True)
class Settings:
    clients: _Clients
    # `ipv4_prefix` and `ipv6_prefix`, which `clients` has too.
    prefixes: tuple[Any, ...]
    # None if clients are told apart by their addresses.
    key_func: Callback | None
    default_limits: list[Rule]
    application_limits: list[Rule]
    # Empty for the automatic store.
    storage_uri: str
    key_prefix: str
    headers_enabled: bool
    dry_run: bool
    ban: Ban | None
    on_breach: Callback | None
    strategy: Strategy
    # Whether each URL of a route has its own budgets.
    key_by_path: bool
    # Whether a limit whose callback raises is skipped, rather than the request failed.
    swallows_errors: bool
    # The keywords that every core limiter is opened with.
    core: dict[str, Any]

    @property
    def has_general_limits(self) -> bool:
        return bool(self.default_limits or self.application_limits)

    @classmethod
    def of(cls, dialect: Dialect, arguments: Mapping[str, Any]) -> Settings:
        """An argument of None is the same as none."""
        if unknown := arguments.keys() - Arguments.__annotations__.keys() - {"key_func"}:
            name = min(unknown)
            known = ["key_func", "default_limits", "application_limits"]
            known += CommonArguments.__annotations__
            advice = dialect.advice(name) or f"the arguments are {', '.join(known)}"
            raise TypeError(f"unknown argument {name!r}; {advice}")
        given = {name: value for name, value in arguments.items() if value is not None}

        core = {
            "on_store_error": given.get("on_store_error", compat.on_store_error(given)),
            "credential_provider": given.get(
                "credential_provider", compat.credential_provider(given)
            ),
            "max_memory": given.get("max_memory", 256 << 20),
            "clock": given.get("clock"),
            "on_refused": given.get("on_refused"),
            "record_keys": flag("record_keys", given.get("record_keys", False)),
        }
        # Limits are opened as they are needed, which is too late to report a mistake in these.
        Limiter("1/second", storage_uri="memory://", ban=given.get("ban"), **core)

        def callback(name: str, argument: str | None) -> Callback | None:
            return Callback.of(name, given[name], argument) if name in given else None

        def general(name: str) -> list[Rule]:
            # Flask's config adds a declaration to the argument's.
            declared = given.get(name)
            declarations = declared if isinstance(declared, compat.Several) else [declared]
            options = compat.general_options(name, given)
            with naming(name):
                found = [it for it in declarations if it not in (None, [], ())]
                return [rule for it in found for rule in declare(dialect, it, options)]

        proxies = _proxies(given.get("trusted_proxies"))
        prefixes = tuple(_number(given.get(name)) for name in ("ipv4_prefix", "ipv6_prefix"))
        # Flask-Limiter demands a `key_func`, so apps whose limits all have their own pass `True`.
        # It may be a proxy, which cannot be compared before there is an app.
        is_by_address = any(given.get("key_func") is it for it in (dialect.address_func, True))
        return cls(
            clients=_Clients(proxies, dialect.asgi, given.get("client_header"), *prefixes),
            prefixes=prefixes,
            key_func=None if is_by_address else callback("key_func", dialect.argument),
            default_limits=general("default_limits"),
            application_limits=general("application_limits"),
            storage_uri=compat.storage_uri(given),
            key_prefix=given.get("key_prefix", ""),
            headers_enabled=flag("headers_enabled", given.get("headers_enabled", True)),
            dry_run=flag("dry_run", given.get("dry_run", False)),
            ban=given.get("ban"),
            on_breach=callback("on_breach", "limit"),
            strategy=compat.strategy(given),
            key_by_path=compat.key_by_path(given),
            swallows_errors=flag("swallow_errors", given.get("swallow_errors", False)),
            core=core,
        )


def _number(value: Any) -> Any:
    """Settings often come from the environment, and a prefix is often written as "/24"."""
    digits = value.strip().removeprefix("/") if isinstance(value, str) else ""
    return int(digits) if digits.isdecimal() else value


def _proxies(trusted: int | str | Iterable[object] | None) -> int | list[str]:
    if isinstance(trusted, int):
        return trusted
    if isinstance(trusted, list | tuple | set | frozenset):
        return [str(network) for network in trusted]
    text = "" if trusted is None else str(trusted).strip()
    return int(text) if text.isdecimal() else [text]
