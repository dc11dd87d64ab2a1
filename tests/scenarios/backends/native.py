from contextlib import nullcontext

from tests.scenarios.backend import Backend, model

TOOLS = ["shop.find_order", {"import_path": "shop.refund", "requires_confirmation": True}]

BACKENDS = {"native": Backend(lambda _: nullcontext({"model": model("desk"), "tools": TOOLS}), on_every_front=True)}
