"""`decklog models`: typed models for other people's kinds."""

import asyncio
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from decklog.cli.options import kube_options
from decklog.data.documents import Malformed, manifests_in
from decklog.errors import DecklogError
from decklog.manifests.files import read_manifests

if TYPE_CHECKING:
    from decklog.codegen.custom import Described
    from decklog.kube.auth.credentials import Kubeconfig


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="FILE|FOLDER|KIND...")
@kube_options
def models(sources: tuple[str, ...], kubeconfig: "Kubeconfig") -> None:
    """Print typed models for CRDs, or for kinds in the cluster.

    A file or a folder gives each served version of each CRD in it, and - is standard input. Any other name
    is looked up in the cluster, as kubectl takes it: certificates.cert-manager.io, or with a version,
    certificates.v1.cert-manager.io.
    """
    from decklog.codegen.custom import in_cluster, source
    from decklog.kube.client import KubeClient

    kinds = [name for name in sources if not _is_file(name)]
    described = [each for name in sources if name not in kinds for each in _in_file(name)]

    async def ask() -> list["Described"]:
        async with KubeClient(kubeconfig.load) as client:
            return await in_cluster(client, kinds)

    if kinds:
        try:
            described += asyncio.run(ask())
        except DecklogError as error:
            raise DecklogError(f"there is no file {' or '.join(kinds)}, and {error}") from None
    # As bytes, since Python source is UTF-8 whatever the terminal's encoding is.
    click.echo(source(described).encode(), nl=False)


def _is_file(name: str) -> bool:
    return name == "-" or "/" in name or name.endswith((".json", ".yaml", ".yml")) or Path(name).exists()


def _in_file(name: str) -> list["Described"]:
    from decklog.codegen.custom import in_manifests

    if name != "-":
        return in_manifests(read_manifests(Path(name)), name)
    try:
        return in_manifests(manifests_in(sys.stdin.buffer.read()), "standard input")
    except Malformed as error:
        raise DecklogError(f"cannot read standard input: {error}") from None
