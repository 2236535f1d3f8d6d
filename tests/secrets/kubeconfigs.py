"""Kubeconfigs as they may be found in a Secret."""

import socket
import ssl

import yaml


def kubeconfig(plane, *, cluster=None, user=None, **top):
    """The administrator's, with these fields changed. None removes one."""
    config = yaml.safe_load(plane.kubeconfig.read_text()) | top
    for section, changes in (("cluster", cluster), ("user", user)):
        entry = config[section + "s"][0]
        fields = entry[section] | (changes or {})
        entry[section] = {name: value for name, value in fields.items() if value is not None}
    return yaml.safe_dump(config)


def with_certificate(plane, server):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(plane.ca_file, plane.ca_file.with_suffix(".key"))
    return tls.wrap_socket(server, server_side=True)


def silent_server(plane):
    """A socket that passes for the plane's API server, and never answers."""
    return with_certificate(plane, socket.create_server(("127.0.0.1", 0)))


def address(server):
    return {"server": f"https://127.0.0.1:{server.getsockname()[1]}"}
