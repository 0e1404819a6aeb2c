"""A guard around a support agent. Try it: python examples/guard.py "Refund 5000 for order 7." """

import re
import sys

from turnkeep import Agent, ToolError

CARD_NUMBER = re.compile(r"\b(?:\d[ -]?){13,19}\b")


class Withheld(Exception):
    """The model said something that the customer must not see."""


class Guard:
    async def wrap_tool(self, call, context, proceed):
        amount = call.input.get("amount")  # As the model wrote it, so of any type.
        if call.name == "refund" and not (isinstance(amount, int | float) and 0 < amount <= 1000):
            raise ToolError("Give a number up to 1,000. More needs a manager.")
        return await proceed(call)

    async def wrap_request(self, request, context, proceed):
        message = await proceed(request, streaming=False)  # No reader sees it before this check.
        if CARD_NUMBER.search(message["content"]):
            raise Withheld("The answer held a card number.")  # It is never stored.
        return message


def refund(order: int, amount: float) -> str:
    """Give the customer money back."""
    return f"Refunded {amount:.2f} for order {order}."


def main(prompt: str, **settings) -> None:
    with Agent(system="You work in support.", tools=[refund], hooks=[Guard()], **settings) as agent:
        try:
            print(agent.session().send(prompt).text)
        except Withheld as reason:
            print(f"Withheld: {reason}")


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]))
