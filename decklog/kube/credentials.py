"""Where an API server is and how to authenticate to it. The `kubernetes` package reads the files."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from decklog.errors import DecklogError


@dataclass(frozen=True)
class Route:
    """All that a connection depends on. Certificates are PEM; with no `authorities`, the system's count."""

    server: str = field(repr=False)
    authorities: bytes = field(default=b"", repr=False)
    certificate: bytes = field(default=b"", repr=False)
    key: bytes = field(default=b"", repr=False)
    verify: bool = True
    server_name: str | None = None
    proxy: str | None = field(default=None, repr=False)
    no_proxy: str = ""


@dataclass(frozen=True)
class Credentials:
    route: Route
    authorization: str = field(default="", repr=False)
    expires: float | None = None
    """Seconds since the epoch."""


@dataclass(frozen=True)
class Kubeconfig:
    """With no `path`: KUBECONFIG, else the pod's ServiceAccount, else ~/.kube/config."""

    path: str | None = None
    context: str | None = None

    def load(self) -> Credentials:
        """Reads the files again, and may run a credential plugin, so it can block."""
        from kubernetes.client.configuration import Configuration

        configuration = Configuration()
        path = self.path or os.environ.get("KUBECONFIG")
        if not path and not self.context and "KUBERNETES_SERVICE_HOST" in os.environ:
            _load_in_cluster(configuration)
            return _credentials(configuration, None)
        path = path or "~/.kube/config"
        if not any(Path(part).expanduser().is_file() for part in path.split(os.pathsep)):
            raise DecklogError(f"there is no kubeconfig at {path}: set KUBECONFIG, or try `decklog sandbox`")
        try:
            return _credentials(configuration, _load_file(configuration, path, self.context))
        except DecklogError:
            raise
        except Exception as error:
            # Only the loader's own messages are safe: a YAML error quotes the file.
            cause = error if type(error).__name__ == "ConfigException" else "it is malformed"
            raise DecklogError(
                f"cannot use the kubeconfig {path} ({cause}): check it with `kubectl config view`"
            ) from None


def _load_in_cluster(configuration: Any) -> None:
    from kubernetes.config import ConfigException, load_incluster_config

    try:
        load_incluster_config(client_configuration=configuration)
    except ConfigException as error:
        raise DecklogError(
            f"cannot use the pod's ServiceAccount ({error}): mount its token, or set KUBECONFIG"
        ) from None


def _load_file(configuration: Any, path: str, context: str | None) -> float | None:
    from kubernetes.config.kube_config import KubeConfigLoader, KubeConfigMerger

    failures: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        failures.append(record.getMessage().strip().splitlines()[0])
        return False

    loader = KubeConfigLoader(KubeConfigMerger(path).config, active_context=context, config_base_path=None)
    # The loader only logs that a credential plugin failed, and goes on as an anonymous user.
    logging.getLogger().addFilter(note)
    try:
        loader.load_and_set(configuration)
    finally:
        logging.getLogger().removeFilter(note)
    if failures:
        raise DecklogError(
            f"the credential plugin of {path} failed ({failures[0]}): try `kubectl get namespaces`"
        )
    expiry = getattr(loader, "expiry", None)
    return expiry.timestamp() if expiry else None


def _credentials(configuration: Any, expires: float | None) -> Credentials:
    from urllib.request import getproxies

    files = (configuration.ssl_ca_cert, configuration.cert_file, configuration.key_file)
    authorities, certificate, key = (Path(file).read_bytes() if file else b"" for file in files)
    authorization = next(iter(configuration.api_key.values()), "").strip()
    if not authorization.isprintable():
        raise DecklogError("the token has a line break or a control character in it: check the kubeconfig")
    proxies = getproxies()
    route = Route(
        configuration.host.rstrip("/"),
        authorities,
        certificate,
        key,
        configuration.verify_ssl,
        configuration.tls_server_name,
        configuration.proxy,
        proxies.get("no", "") if configuration.proxy in proxies.values() else "",  # Not for a proxy-url.
    )
    return Credentials(route, authorization, expires)
