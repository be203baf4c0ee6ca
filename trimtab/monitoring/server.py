"""Serves `/metrics` from threads of its own."""

import errno
import logging

from prometheus_client import CollectorRegistry, Metric, start_http_server

from trimtab.errors import InputError
from trimtab.monitoring.isolation import Fuse
from trimtab.monitoring.metrics import Metrics

FIXES = {
    errno.EADDRINUSE: "stop what is using that port, or choose another",
    errno.EACCES: "choose a port from 1024 up",
}


class MetricsServer(Metrics):
    def __init__(self, host: str, port: int, fuse: Fuse) -> None:
        super().__init__()
        self._fuse = fuse
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self.url = f"http://{address}/metrics"
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._server, _ = start_http_server(port, host, registry)
        except (OSError, UnicodeError) as error:  # a malformed host name raises UnicodeError
            fix = FIXES.get(getattr(error, "errno", 0), "the host must be an address of this machine")
            cause = getattr(error, "strerror", None) or error
            raise InputError(f"can't serve /metrics on {address}: {cause}; {fix}") from error
        # By default, each client that hangs up puts a traceback on the terminal.
        self._server.handle_error = _log_failed_request  # type: ignore[method-assign]

    def collect(self) -> list[Metric]:
        with self._fuse:
            return super().collect()
        return []

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def _log_failed_request(request: object, client_address: object) -> None:
    logging.getLogger(__name__).debug("A request from %s failed", client_address, exc_info=True)
