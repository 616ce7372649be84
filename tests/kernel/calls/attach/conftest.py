import pytest

from foldline.kernel import RuntimeKernel
from support.loops import LOOPS


@pytest.fixture
async def kernel():
    errors = []
    async with RuntimeKernel(store=":memory:", on_error=errors.append) as kernel:
        yield kernel
    assert [report for report in errors if report.source != "fold"] == []


@pytest.fixture(params=LOOPS, ids=lambda loop: loop.format)
def loop_class(request):
    return request.param
