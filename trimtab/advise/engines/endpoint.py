"""Scrapes a server's `/metrics` URL. The URL's password and query may be secrets, so no message shows them."""

import ssl
from urllib.parse import urlsplit

from trimtab.advise.engines.scrape import Scrape, sample_on
from trimtab.errors import InputError

TIMEOUT_S = 5
MAX_BYTES = 64 << 20


class Endpoint:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        # After an unescaped "/" in a password, the user's name would be taken for the host.
        if not valid or "@" in parts.path + parts.query + parts.fragment:
            raise InputError(
                "a URL should be like http://[USER:PASSWORD@]HOST:PORT/metrics, with any / ? # [ ] in the password "
                "percent-encoded"
            )
        path = "/metrics" if parts.path.rstrip("/") in ("", "/v1") else parts.path
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{path}"
        self.url = f"{self.name}?{parts.query}" if parts.query else self.name
        self._url_with_login = parts._replace(path=path).geturl()
        self._certificates = ssl.create_default_context()  # the system's, which may include the cluster's own

    def scrape(self) -> Scrape:
        scrape = Scrape()
        for sample in filter(None, map(sample_on, self._fetch().splitlines())):
            scrape.add(sample)
        if not scrape.readings():
            raise InputError(
                f"{self.name} has no vLLM metrics; is it a vLLM server, started without --disable-log-stats? "
                "Under verl, set actor_rollout_ref.rollout.disable_log_stats=False"
            )
        return scrape

    def _fetch(self) -> str:
        import httpx2

        # Proxy variables are ignored, as in Prometheus, because a proxy seldom reaches a cluster's own nodes.
        client = httpx2.Client(verify=self._certificates, trust_env=False, follow_redirects=True, timeout=TIMEOUT_S)
        try:
            with client, client.stream("GET", self._url_with_login) as response:
                return next(response.raise_for_status().iter_bytes(MAX_BYTES), b"").decode(errors="ignore")
        except httpx2.HTTPStatusError as error:
            cause = f"it answered with status {error.response.status_code}"
        except (httpx2.NetworkError, httpx2.TimeoutException) as error:
            cause = str(error)
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            cause = f"the request failed with {type(error).__name__}"  # the error's own text may quote the query
        raise InputError(f"can't scrape {self.name}: {cause}")
