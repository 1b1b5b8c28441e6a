"""The request engine behind `tidegate.flask`, `fastapi`, `django`, `asgi` and `wsgi`.

In the order in which a limit passes through them:

- `limiter` is the public class, and `settings` checks its arguments.
- `rules` checks one declaration, `decorators` wraps a function in a *guard* that enforces it, and
  `marks` records it on the handler or group.
- `app_state` opens one limiter's limits in one app's store, and `bans` keeps its bans there.
- `routes` works out which limits apply to a route and names them. `plan` groups them by the point
  at which they are decided, and a `site`, which stands for one app, caches its plans.
- `request` holds what one request has spent, `admission` decides a group of limits for it, and
  `results` describes the outcome to the app.

None of those imports a framework. An adapter subclasses `BaseLimiter` and `Site`. `asgi`,
`closing_body` and `middleware` serve plain ASGI and WSGI, and the `starlette_*` modules are most of
the FastAPI adapter.
`compat`, `flask_limiter` and `slowapi` translate the options of those two libraries.
"""
