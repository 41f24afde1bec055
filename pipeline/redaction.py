"""Keep secrets out of messages."""

import re


def redacted(text: str) -> str:
    """`text` without the credentials and signatures that URLs can carry."""
    text = re.sub(r"(:/+)(?:[^\s/]*:\S*|[^\s/]+)@", r"\1", text)
    return re.sub(r"[?#][\w.%&~-]+=[^\s'\")]*", "", text)
