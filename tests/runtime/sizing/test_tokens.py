import base64
import hashlib

from foldline.runtime.sizing.tokens import vocabulary

PUBLISHED = (
    "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"  # tiktoken's hash of o200k_base.tiktoken.
)


def test_the_packed_vocabulary_is_the_published_one():
    lines = (b"%b %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(vocabulary()))
    assert hashlib.sha256(b"".join(lines)).hexdigest() == PUBLISHED
