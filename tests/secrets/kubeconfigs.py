"""Kubeconfigs as they may be found in a Secret."""

import socket

import yaml


def kubeconfig(plane, *, cluster=None, user=None, **top):
    """The administrator's, with these fields changed. None removes one."""
    config = yaml.safe_load(plane.kubeconfig.read_text()) | top
    for section, changes in (("cluster", cluster), ("user", user)):
        entry = config[section + "s"][0]
        fields = entry[section] | (changes or {})
        entry[section] = {name: value for name, value in fields.items() if value is not None}
    return yaml.safe_dump(config)


def silent_server():
    """A socket that takes connections and never answers."""
    return socket.create_server(("127.0.0.1", 0), backlog=256)


def address(server):
    return {"server": f"https://127.0.0.1:{server.getsockname()[1]}"}
