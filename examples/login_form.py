"""A login form, from an app factory, that counts only wrong passwords.

gunicorn --chdir examples --workers 4 "login_form:create_app()"
"""

from flask import Blueprint, Flask, render_template_string, request
from tidegate.flask import Limiter, RateLimitExceeded
from werkzeug.security import check_password_hash, generate_password_hash

PASSWORDS = {"ada": generate_password_hash("correct horse")}
FORM = """<!doctype html>
<title>Log in</title>
<p>{{ message }}</p>
<form method="post">
  <label>Name <input name="name"></label>
  <label>Password <input name="password" type="password"></label>
  <button>Log in</button>
</form>
"""

limiter = Limiter(default_limits=["1000/hour"])
auth = Blueprint("auth", __name__)


def account():
    return request.form.get("name", "").strip().lower()


def failed(response):
    return response.status_code == 401


@auth.route("/login", methods=["GET", "POST"])
# One address cannot try many passwords, and many addresses cannot try them on one account.
@limiter.limit("5/minute", methods=["POST"], deduct_when=failed)
@limiter.limit("20/hour", methods=["POST"], deduct_when=failed, key_func=account)
def login():
    if request.method != "POST":
        return render_template_string(FORM)
    known = PASSWORDS.get(account())
    if not known or not check_password_hash(known, request.form.get("password", "")):
        return render_template_string(FORM, message="Wrong name or password."), 401
    return "Welcome."


@auth.errorhandler(RateLimitExceeded)
def too_many_attempts(refusal):
    message = f"Too many attempts. Try again in {refusal.retry_after} seconds."
    return render_template_string(FORM, message=message), 429


def create_app(**config):
    app = Flask(__name__)
    app.config.from_prefixed_env()
    app.config.update(config)
    limiter.init_app(app)
    app.register_blueprint(auth)
    return app
