"""The product's version."""

import hashlib
from functools import cache
from pathlib import Path

__version__ = "0.4.0"


@cache
def build() -> str:
    """The version and a digest of the code that workers run, since two checkouts of one version can differ."""
    root = Path(__file__).parent.parent
    digest = hashlib.sha256()
    for package in ("algorithms", "pipeline", "shards"):
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_text(encoding="utf-8").encode())
    return f"{__version__}+{digest.hexdigest()[:8]}"
