"""The tools of the demo shop. Its orders live in memory, so a restart undoes every refund."""

from dataclasses import dataclass


@dataclass
class Order:
    item: str
    price: int
    status: str


ORDERS = {
    7: Order("a cast-iron teapot", 48, "on its way"),
    8: Order("a tin of sencha", 12, "delivered"),
    9: Order("four cups", 30, "being packed"),
}


def find_order(order_id: int) -> str:
    """Look up an order by its number."""
    if not (order := ORDERS.get(order_id)):
        return _unknown(order_id)
    return f"Order {order_id} ({order.item}, ${order.price}) is {order.status}."


def refund(order_id: int) -> str:
    """Refund an order in full."""
    if not (order := ORDERS.get(order_id)):
        return _unknown(order_id)
    if order.status == "refunded":
        return f"Order {order_id} has already been refunded."
    order.status = "refunded"
    return f"Refunded ${order.price} for order {order_id}."


def _unknown(order_id: int) -> str:
    return f"There is no order {order_id}. The shop has orders {', '.join(map(str, ORDERS))}."
