"""An agent over HTTP. It keeps nothing: a route submits, decides or follows, and the store knows.

`app` has the routes and the worker. `plain`, `vercel` and `ag_ui` are the three protocols, and the
last two share `chat`. `streams` sends what a follower gets.
"""

from turnkeep.server.app import App, create_app
from turnkeep.server.client import stored_id

__all__ = ["App", "create_app", "stored_id"]
