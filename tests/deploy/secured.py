"""Certificates, and servers that insist on them or on a .creds file."""

import base64
import binascii
import json
import secrets
import shutil
import socket
from pathlib import Path

import nkeys
import psycopg
import trustme

from decklog.sandbox import Process, free_port, tool

PASSWORD_LOGIN = "authorization { user: decklog, password: hush, timeout: 10 }"


class Certificates:
    """The server's is for 127.0.0.1 alone. `other_ca` has signed nothing."""

    def __init__(self, directory):
        def write(name, blob):
            blob.write_to_path(directory / name)
            return directory / name

        def issue(name, identity):
            leaf = authority.issue_cert(identity)
            return write(f"{name}.crt", leaf.cert_chain_pems[0]), write(f"{name}.key", leaf.private_key_pem)

        authority = trustme.CA()
        self.ca = write("ca.crt", authority.cert_pem)
        self.other_ca = write("other-ca.crt", trustme.CA().cert_pem)
        self.server, self.server_key = issue("server", "127.0.0.1")
        self.client, self.client_key = issue("client", "client.decklog.test")


class Nats(Process):
    """A server with exactly this configuration, in which PORT and STORE are filled in."""

    def __init__(self, directory, config):
        self.port = free_port()
        file = directory / "nats.conf"
        file.write_text(config.replace("PORT", str(self.port)).replace("STORE", str(directory)))
        super().__init__([tool("nats-server"), "--config", file], directory / "nats.log", ready=self._greets)

    def _greets(self):
        with socket.create_connection(("127.0.0.1", self.port), timeout=5) as link:
            return link.recv(4) == b"INFO"


def tls_nats(directory, certificates, login, *, verify=False):
    files = {
        "cert_file": certificates.server,
        "key_file": certificates.server_key,
        "ca_file": certificates.ca,
    }
    tls = json.dumps(files | {"verify": verify, "timeout": 10}, default=str, indent=1)
    return Nats(
        directory, f'listen: "127.0.0.1:PORT"\njetstream {{ store_dir: "STORE" }}\ntls: {tls}\n{login}'
    )


def require_tls(server, certificates):
    with psycopg.connect(server.create_database().replace("+psycopg", ""), autocommit=True) as connection:
        data = Path(connection.execute("SHOW data_directory").fetchone()[0])
        connection.execute("ALTER SYSTEM SET ssl = on")
    for source in (certificates.server, certificates.server_key):
        copy = Path(shutil.copy(source, data))
        copy.chmod(0o600)
        shutil.chown(copy, data.stat().st_uid)
    (data / "pg_hba.conf").write_text("hostssl all all 127.0.0.1/32 scram-sha-256\n")
    server.process.restart()


class _Identity:
    """An NKey, which can sign the JWTs of NATS's decentralised authentication."""

    def __init__(self, prefix):
        raw = bytes([nkeys.PREFIX_BYTE_SEED | prefix >> 5, (prefix & 31) << 3]) + secrets.token_bytes(32)
        self.seed = base64.b32encode(raw + binascii.crc_hqx(raw, 0).to_bytes(2, "little")).rstrip(b"=")
        self._pair = nkeys.from_seed(self.seed)
        self.public = self._pair.public_key.decode()

    def vouch(self, subject, kind, **claims):
        def encode(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        body = {"iss": self.public, "sub": subject.public, "nats": {"type": kind, "version": 2, **claims}}
        parts = ({"typ": "JWT", "alg": "ed25519-nkey"}, body)
        signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
        return (signed + b"." + encode(self._pair.sign(signed))).decode()


def operator_mode():
    """A server's login configuration, and the .creds file of its one user."""
    operator = _Identity(nkeys.PREFIX_BYTE_OPERATOR)
    system, account = _Identity(nkeys.PREFIX_BYTE_ACCOUNT), _Identity(nkeys.PREFIX_BYTE_ACCOUNT)
    user = _Identity(nkeys.PREFIX_BYTE_USER)
    unlimited = dict.fromkeys(["subs", "data", "payload"], -1)
    limits = unlimited | dict.fromkeys(["conn", "disk_storage", "mem_storage", "streams", "consumer"], -1)
    accounts = {
        system.public: operator.vouch(system, "account"),
        account.public: operator.vouch(account, "account", limits=limits),
    }
    config = f"""
        operator: "{operator.vouch(operator, "operator")}"
        system_account: "{system.public}"
        resolver: MEMORY
        resolver_preload: {json.dumps(accounts, indent=1)}
    """
    blocks = {"NATS USER JWT": account.vouch(user, "user", **unlimited), "USER NKEY SEED": user.seed.decode()}
    return config, "\n".join(f"-----BEGIN {k}-----\n{v}\n------END {k}------\n" for k, v in blocks.items())
