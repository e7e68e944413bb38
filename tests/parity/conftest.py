import pytest
import torch


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """Each device in turn, without TF32, whose 10 bits would miss the tolerances."""
    # Not by monkeypatch, which may undo by deleting, and these attributes cannot be deleted.
    backends = (torch.backends.cuda.matmul, torch.backends.cudnn) if request.param == "cuda" else ()
    previous_flags = [backend.allow_tf32 for backend in backends]
    for backend in backends:
        backend.allow_tf32 = False
    yield request.param
    for backend, allowed in zip(backends, previous_flags, strict=True):
        backend.allow_tf32 = allowed
