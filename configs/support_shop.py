"""The tools of the support desk. Its orders live in memory: replace them with calls to your own shop."""

from dataclasses import dataclass

from pydantic import PositiveInt
from pydantic_ai import RunContext
from pydantic_ai.exceptions import ToolFailed

from agentpool import AgentContext


@dataclass
class Order:
    customer: str
    item: str
    price: int
    refunded: int = 0


ORDERS = {
    7: Order("end-user:site:c-1001", "a cast-iron teapot", 48),
    8: Order("end-user:site:c-1001", "a tea table", 620),
    9: Order("end-user:site:c-1002", "four cups", 30),
}


def find_order(ctx: RunContext[AgentContext], order_id: int) -> str:
    """Look up one of the customer's orders by its number."""
    order = _own_order(ctx, order_id)
    return f"Order {order_id} is {order.item}. It cost ${order.price}, of which ${order.refunded} has been refunded."


def refund(ctx: RunContext[AgentContext], order_id: int, amount: PositiveInt) -> str:
    """Refund an order, in whole dollars. An order can be refunded only once."""
    order = _own_order(ctx, order_id)
    if order.refunded:  # or many small refunds would get around the approval of a large one
        raise ToolFailed(f"Order {order_id} has already had a refund.")
    if amount > order.price:
        raise ToolFailed(f"Order {order_id} cost only ${order.price}.")
    order.refunded = amount
    return f"Refunded ${amount} for order {order_id}."


def _own_order(ctx: RunContext[AgentContext], order_id: int) -> Order:
    """The customer is the signed-in caller, and never an argument that the model could choose."""
    if (order := ORDERS.get(order_id)) is None or order.customer != ctx.deps.caller.user:
        raise ToolFailed(f"This customer has no order {order_id}.")
    return order
