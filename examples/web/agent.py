"""The agent behind the example page. From turnkeep's folder:

npm --prefix examples/web start -- --local
"""

import hashlib

from turnkeep import Agent, Tool


def get_weather(city: str) -> str:
    """Current weather in a city."""
    return f"18 °C and sunny in {city}"


def book_table(restaurant: str, guests: int) -> str:
    """Book a table at a restaurant."""
    return f"Booked a table for {guests} at {restaurant}."


agent = Agent(name="web", tools=[get_weather, Tool(book_table, approval=True)])


async def authenticate(request):
    """Each browser makes up a token, and is an owner. A real site checks its own sign-in here."""
    token = request.headers.get("authorization", "").removeprefix("Bearer ")
    return hashlib.sha256(token.encode()).hexdigest() if len(token) >= 32 else None
