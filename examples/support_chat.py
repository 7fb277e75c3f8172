"""A support chat behind Starlette. Replies stream, and a refund waits for a member of staff.

Kill the server at any moment and start it again: the turn goes on, and no refund is paid twice.

    python support_chat.py          # uses the model that `redea` would, and port 8000

    curl -N localhost:8000/chat -H 'Authorization: Bearer ana-demo' \\
         -d '{"id": "m1", "text": "Order 7 came broken. Please refund it."}'
    curl localhost:8000/staff/ana -H 'Authorization: Bearer rui-demo'
    curl localhost:8000/staff/ana -H 'Authorization: Bearer rui-demo' \\
         -d '{"request": REQUEST_ID, "approve": true}'

A client that loses its connection posts the same message again, and gets that turn from its start.
"""

import contextlib
import json
import os
import sqlite3
from collections.abc import AsyncIterator
from dataclasses import asdict, dataclass

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

import redea

# These stand for your own sign-in and your own database.
CUSTOMERS, STAFF = {"ana-demo": "ana", "bo-demo": "bo"}, {"rui-demo": "rui"}
SHOP = """
    CREATE TABLE IF NOT EXISTS orders (id INTEGER PRIMARY KEY, customer, item, cents);
    CREATE TABLE IF NOT EXISTS refunds (order_id INTEGER PRIMARY KEY, key);
    INSERT OR IGNORE INTO orders VALUES (7, 'ana', 'teapot', 2400), (8, 'bo', 'lamp', 5900);
"""
PREFIX = "support-"  # of this application's sessions, of which each customer has one


@dataclass
class Deps:
    """The tools learn who the customer is from here, so the model cannot name another."""

    customer: str
    shop: sqlite3.Connection


@redea.tool(effect="read")
async def orders(ctx: redea.Context) -> list[dict]:
    """List the customer's orders."""
    query = "SELECT id, item, cents FROM orders WHERE customer = ?"
    return [dict(row) for row in ctx.deps.shop.execute(query, [ctx.deps.customer])]


@redea.tool(effect="idempotent", approval=True)
async def refund(ctx: redea.Context, order: int) -> str:
    """Refund one of the customer's orders in full. A member of staff must approve it."""
    shop, query = ctx.deps.shop, "SELECT cents FROM orders WHERE id = ? AND customer = ?"
    if not (found := shop.execute(query, [order, ctx.deps.customer]).fetchone()):
        raise ValueError("The customer has no such order.")
    # After a crash this runs again with the same key, as a payment service's API expects.
    with shop:
        shop.execute("INSERT OR IGNORE INTO refunds VALUES (?, ?)", [order, ctx.key])
    (key,) = shop.execute("SELECT key FROM refunds WHERE order_id = ?", [order]).fetchone()
    return f"Refunded {found['cents']} cents." if key == ctx.key else "It was refunded before."


@contextlib.asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[dict]:
    role = "You answer the customers of a small shop. Be brief."
    with contextlib.closing(sqlite3.connect("shop.db")) as shop:
        shop.row_factory = sqlite3.Row
        shop.executescript(SHOP)
        async with redea.Harness(tools=[orders, refund], role=role, coding_tools=False) as harness:
            for name in await harness.unfinished():
                if name.startswith(PREFIX):
                    session = await harness.open(name, deps=Deps(name.removeprefix(PREFIX), shop))
                    try:
                        await session.resume()
                    except redea.RedeaError as error:  # another worker may have been quicker
                        print(error)
            yield {"harness": harness, "shop": shop}


async def chat(request: Request) -> Response:
    customer, body = signed_in(request, CUSTOMERS), await fields(request, id=str, text=str)
    stream = await request.state.harness.stream(
        body["text"],
        session=PREFIX + customer,
        id=body["id"],
        deps=Deps(customer, request.state.shop),
    )

    async def lines() -> AsyncIterator[str]:
        async for piece in stream:
            is_retry = isinstance(piece, redea.Retry)
            yield json.dumps({"discard": piece.discard} if is_retry else {"text": piece}) + "\n"
        yield json.dumps({"outcome": (await stream.wait()).outcome}) + "\n"

    return StreamingResponse(lines(), media_type="application/x-ndjson")


async def staff(request: Request) -> Response:
    """GET lists what waits in a customer's chat, and POST decides one request."""
    name, customer = signed_in(request, STAFF), request.path_params["customer"]
    deps = Deps(customer, request.state.shop)
    session = await request.state.harness.open(PREFIX + customer, deps=deps)
    if request.method != "POST":
        return JSONResponse([asdict(waiting) for waiting in await session.requests()])
    body = await fields(request, request=int, approve=bool)
    await session.decide(body["approve"], request=body["request"], by=name)
    return Response(status_code=202)


def signed_in(request: Request, names: dict[str, str]) -> str:
    token = request.headers.get("authorization", "").removeprefix("Bearer ")
    if token not in names:
        raise HTTPException(401)
    return names[token]


async def fields(request: Request, /, **types: type) -> dict:
    with contextlib.suppress(ValueError, AttributeError):
        body = await request.json()
        if all(type(body.get(name)) is kind for name, kind in types.items()):
            return body
    wanted = ", ".join(f"{name} ({kind.__name__})" for name, kind in types.items())
    raise HTTPException(400, f"Send a JSON object with {wanted}.")


async def refused(request: Request, error: Exception) -> Response:
    return JSONResponse({"error": str(error)}, 400 if isinstance(error, redea.UsageError) else 409)


app = Starlette(
    routes=[
        Route("/chat", chat, methods=["POST"]),
        Route("/staff/{customer}", staff, methods=["GET", "POST"]),
    ],
    exception_handlers={redea.RedeaError: refused},
    lifespan=lifespan,
)

if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(os.environ.get("PORT", "8000")))
