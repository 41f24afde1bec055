"""Keep secrets out of messages."""

import re


def redacted(text: str) -> str:
    """`text` without the credentials and signatures that URLs can carry."""
    text = re.sub(r"(:/+)(?:[^\s/]*:\S*|[^\s/]+)@", r"\1", text)
    # A query may hold quotes and brackets. Those at its end belong to the message.
    return re.sub(r"[?#&][\w.%&~-]+=\S*?(?=(?:['\")]+[.,:]?)?(?:\s|$))", "", text)
