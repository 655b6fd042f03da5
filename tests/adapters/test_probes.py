import subprocess
import sys

import numpy as np
import pytest

from rewriter.diagnose.values import describe, digest


def test_the_probes_that_every_process_may_load_import_no_framework():
    code = (
        "import sys; from rewriter.diagnose import arrays; import rewriter.plugin\n"
        "from rewriter.diagnose import Tracer\n"
        "print(sorted({'torch', 'tensorflow', 'keras', 'numpy', 'libcst', 'rich'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_a_digest_goes_by_the_values_and_not_their_layout():
    values = np.arange(6.0).reshape(2, 3)
    assert digest(np.asfortranarray(values)) == digest(values)
    others = [
        values,
        values.T,
        values.reshape(3, 2),
        values.astype("f4"),
        -values,
        [values],
        np.array(["a", 1], object),
    ]
    assert len({digest(value) for value in others}) == len(others)
    assert describe({"x": values, "rest": [1, "a", object()]}) == "{x: float64[2, 3], rest: [1, 'a', object]}"
    assert digest(object()) is None


@pytest.mark.slow
def test_every_sort_of_pytorch_tensor_is_read_or_passed_over():
    import torch

    values = torch.arange(6.0).reshape(2, 3)
    assert digest(values.T.contiguous().T) == digest(values.clone().requires_grad_()) == digest(values)
    others = [
        values,
        values[:, 1],
        values.bfloat16(),
        values.to_sparse(),
        values[0, :1].expand(3),
        values[:0],
        values > 1,
    ]
    assert len({digest(value) for value in others} - {None}) == len(others)
    assert digest(torch.empty(2, device="meta")) is digest(torch.nn.UninitializedParameter()) is None
    values.untyped_storage().resize_(48)  # Reading it has not pinned its memory.
