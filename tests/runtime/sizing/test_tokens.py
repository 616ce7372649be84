import base64
import hashlib
import subprocess
import sys

from foldline.runtime.sizing.tokenizer import vocabulary

PUBLISHED = (
    "446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d"  # tiktoken's hash of o200k_base.tiktoken.
)


def test_the_packed_vocabulary_is_the_published_one():
    lines = (b"%b %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(vocabulary()))
    assert hashlib.sha256(b"".join(lines)).hexdigest() == PUBLISHED


def test_threads_that_all_want_the_tokenizer_at_once_build_only_one():
    program = """
from concurrent.futures import ThreadPoolExecutor
import tiktoken
from foldline.runtime import count_tokens

build = tiktoken.Encoding
tiktoken.Encoding = lambda *arguments, **options: print("built") or build(*arguments, **options)
print(set(ThreadPoolExecutor(8).map(count_tokens, ["two words"] * 8)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["built", "{2}"]
