"""What `tidegate.flask` and `tidegate.fastapi` share, which is all but their frameworks' hooks.

A decorator only leaves a rule on its target (`rules`). By the first request each route's rules are
resolved into a plan (`plans`), whose limits are kept in one app's store (`binding`). A request then
follows its route's plan (`visit`).
"""
