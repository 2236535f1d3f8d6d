"""A chart, and one loopback server that is both its repository and a pull-through image registry."""

import base64
import hashlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

OCI = "application/vnd.oci.image"
AMD64, ARM64 = "sha256:" + "a" * 64, "sha256:" + "b" * 64
TOKEN = "marker-registry-token"


def chart_archive(name, templates, values="{}"):
    files = {"Chart.yaml": json.dumps({"apiVersion": "v2", "name": name, "version": "1.0.0"})}
    files |= {"values.yaml": values} | {f"templates/{file}": text for file, text in templates.items()}
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for path, text in files.items():
            entry = tarfile.TarInfo(f"{name}/{path}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


class Artifacts(ThreadingHTTPServer):
    """Under /v2/, `basic/…` and `token/…` need `login`, and `missing` names what it does not have."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.host = f"127.0.0.1:{self.server_port}"
        self.files = {}
        self.served = []
        self.missing = set()
        self.login = ""
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *exc_info):
        self.shutdown()
        super().__exit__(*exc_info)

    def publish(self, repository, name, archive):
        """Serve the chart from a classic repository, and return the definition's `helmChart`."""
        entry = {"apiVersion": "v2", "name": name, "version": "1.0.0", "urls": [f"{name}-1.0.0.tgz"]}
        index = {"apiVersion": "v1", "entries": {name: [entry]}}
        self.files[f"/{repository}/index.yaml"] = json.dumps(index).encode()
        self.files[f"/{repository}/{name}-1.0.0.tgz"] = archive
        return {"name": name, "repository": f"http://{self.host}/{repository}", "version": "1.0.0"}

    def publish_oci(self, repository, name, archive):
        def blob(content, media_type):
            digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
            self.files[f"/v2/{repository}/{name}/blobs/{digest}"] = content
            return {
                "mediaType": f"application/vnd.cncf.helm.{media_type}",
                "digest": digest,
                "size": len(content),
            }

        config = blob(json.dumps({"name": name, "version": "1.0.0"}).encode(), "config.v1+json")
        layers = [blob(archive, "chart.content.v1.tar+gzip")]
        manifest = json.dumps({"schemaVersion": 2, "config": config, "layers": layers}).encode()
        for version in ("1.0.0", f"sha256:{hashlib.sha256(manifest).hexdigest()}"):
            self.files[f"/v2/{repository}/{name}/manifests/{version}"] = manifest
        return {"name": name, "repository": f"oci://{self.host}/{repository}", "version": "1.0.0"}

    def asked(self, prefix):
        return sorted(path for path in self.served if path.startswith(prefix))


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path, given = self.server, self.path.partition("?")[0], self.headers["Authorization"]
        basic = "Basic " + base64.b64encode(server.login.encode()).decode()
        bearer = f'Bearer realm="http://{server.host}/token",service="mirror",scope="repository:x:pull,push"'
        # A careless registry repeats the credentials in its refusals.
        if path == "/token":
            self.answer(*((200, {"token": TOKEN}) if given == basic else (403, {"refused": given})))
        elif path.startswith("/v2/basic/") and given != basic:
            self.answer(401, {"refused": given}, {"WWW-Authenticate": 'Basic realm="mirror"'})
        elif path.startswith("/v2/token/") and given != f"Bearer {TOKEN}":
            self.answer(401, {"refused": given}, {"WWW-Authenticate": bearer})
        elif path in server.files:
            digest = f"sha256:{hashlib.sha256(server.files[path]).hexdigest()}"
            self.answer(200, server.files[path], {"Docker-Content-Digest": digest})
        elif "/manifests/" not in path or path in server.missing:
            self.answer(404, {"refused": given})
        elif path.endswith("/multi"):
            platforms = {ARM64: "arm64", AMD64: "amd64"}.items()
            children = [{"digest": d, "platform": {"os": "linux", "architecture": a}} for d, a in platforms]
            self.answer(200, {"schemaVersion": 2, "mediaType": f"{OCI}.index.v1+json", "manifests": children})
        else:
            self.answer(200, {"schemaVersion": 2, "layers": []})

    do_HEAD = do_GET

    def answer(self, status, body, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        if status == 200:
            self.server.served.append(self.path)
        self.send_response(status)
        standard = {"Content-Length": len(body), "Content-Type": f"{OCI}.manifest.v1+json"}
        for name, value in (standard | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass
