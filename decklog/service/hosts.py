"""Host names, and which requests cannot have come from a stranger's web page."""

import ipaddress
from collections.abc import Container, Iterable
from urllib.parse import urlsplit

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def bind_address(host: str) -> str | None:
    """What asyncio takes for a `--host`. None is every address of each family that the machine has."""
    return None if host == "all" else host


def url_host(host: str) -> str:
    """How a URL on this machine names a server that listens on a `--host`."""
    return "localhost" if host == "all" else f"[{host}]" if ":" in host else host


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def plain_address(peer: str) -> str:
    """A socket for both families spells an IPv4 address as one of IPv6."""
    return str(getattr(_address(peer), "ipv4_mapped", None) or peer)


def is_among(host: str, networks: Iterable[Network]) -> bool:
    return (address := _address(host)) is not None and any(address in network for network in networks)


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def host_name(text: str) -> str:
    """Of a Host header, or of a name or URL in the settings. Empty when malformed."""
    try:
        return (urlsplit(text if "://" in text else f"//{text}").hostname or "").rstrip(".")
    except ValueError:
        return ""


def is_expected(header: str, names: Container[str] = ()) -> bool:
    """An address always is, since only a name can be rebound to this server by a stranger."""
    name = host_name(header)
    return name == "localhost" or name in names or _address(name) is not None
