"""Our own Prefect server. It serves the socket that it inherits, until its standard input closes or gets a byte."""

import asyncio
import gc
import os
import random
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

STOP_SECONDS = 5
BUSY_SECONDS, LONGEST_PAUSE_SECONDS = 30.0, 0.2


@dataclass(frozen=True)
class Retrying:
    """SQLite refuses a transaction that has read while another has written. Prefect undoes it and answers 503.

    Its own client then tries again, seconds later. The UI and curl do not, so the server does it for all.
    """

    app: Callable[[Message, Receive, Send], Awaitable[None]]

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        received, deadline = list[Message](), time.monotonic() + BUSY_SECONDS
        while await self._was_busy(scope, received, receive, send, deadline):
            await asyncio.sleep(random.uniform(0, LONGEST_PAUSE_SECONDS))
        return None

    async def _was_busy(
        self, scope: Message, received: list[Message], receive: Receive, send: Send, deadline: float
    ) -> bool:
        again, is_busy = received.copy(), False

        async def receive_again() -> Message:
            if again:
                return again.pop(0)
            received.append(await receive())
            return received[-1]

        async def send_unless_busy(message: Message) -> None:
            nonlocal is_busy
            is_busy |= message.get("status") == 503 and time.monotonic() < deadline
            if not is_busy:
                await send(message)

        try:
            await self.app(dict(scope), receive_again, send_unless_busy)
        except Exception:
            if not is_busy:  # the app raises what it has answered 503 to
                raise
        return is_busy


def main(descriptor: str, lifetime: str) -> None:
    gc.disable()  # these imports make many objects and little garbage
    import uvicorn
    from prefect.server.api.server import create_app

    app = Retrying(create_app(ephemeral=lifetime == "temporary", final=True))
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="on"))
    gc.freeze()
    gc.enable()

    def watch() -> None:
        os.read(0, 1)
        server.should_exit = True
        time.sleep(STOP_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    server.run([socket.socket(fileno=int(descriptor))])
    os._exit(0)  # all is stored, and taking Prefect's modules apart would take a second


if __name__ == "__main__":
    main(*sys.argv[1:])
