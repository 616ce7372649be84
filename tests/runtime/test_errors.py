import copy
import pickle

import pytest

from foldline.runtime import CorruptLog, FoldlineError, ProviderError, SummaryRejected


class Custom(FoldlineError, LookupError):
    def __init__(self, thing, *, count):
        super().__init__(f"{count} of {thing}")
        self.count = count


@pytest.mark.parametrize("duplicate", [copy.copy, lambda error: pickle.loads(pickle.dumps(error))])
@pytest.mark.parametrize(
    "error",
    [
        ProviderError("Too long.", "context", status=400, window=8, prompt_tokens=9, retry_after=0.5),
        SummaryRejected("It rambles.", "malformed_summary"),
        CorruptLog("s1", 7, "the hash is wrong"),
        Custom("pears", count=3),
    ],
)
def test_an_error_survives_pickling_with_its_message_and_fields(error, duplicate):
    twin = duplicate(error)
    assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))
