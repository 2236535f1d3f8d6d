"""A script that installs one conda-forge package: `_conda.py SPEC PREFIX CACHE`.

It runs in a process of its own, so that callers carry neither rattler's threads nor its memory,
and may already be inside an event loop.
"""

import asyncio
import sys
from pathlib import Path

import rattler


async def _install(spec: str, prefix: Path, cache: Path) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        [spec],
        gateway=rattler.Gateway(cache_dir=cache / "repodata", show_progress=True),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=True)


if __name__ == "__main__":
    try:
        asyncio.run(_install(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])))
    except Exception as error:  # rattler's errors share no base class.
        print(error)
        sys.exit(1)
