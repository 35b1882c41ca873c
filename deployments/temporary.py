"""A Prefect server for one command. It serves the socket that it inherits, until its standard input closes."""

import gc
import os
import socket
import sys
import threading
import time

STOP_SECONDS = 5


def main() -> None:
    gc.disable()  # these imports make many objects and little garbage
    import uvicorn
    from prefect.server.api.server import create_app

    server = uvicorn.Server(uvicorn.Config(create_app(ephemeral=True, final=True), log_level="error", lifespan="on"))
    gc.freeze()
    gc.enable()

    def watch() -> None:
        os.read(0, 1)
        server.should_exit = True
        time.sleep(STOP_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    server.run([socket.socket(fileno=int(sys.argv[1]))])
    os._exit(0)  # all is stored, and taking Prefect's modules apart would take a second


if __name__ == "__main__":
    main()
