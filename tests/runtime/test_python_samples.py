"""The samples that use KL from other libraries."""

import copy
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[2] / "samples"


def test_dask_maps_a_kernel_over_worker_processes():
    pytest.importorskip("distributed")
    command = [sys.executable, SAMPLES / "dask_map.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.stdout == "8000 rows, with lengths from 1.0000 to 1.0000\n", done.stderr


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_transformer_block_agrees_with_pytorch_within_bf16_rounding(device):
    torch = pytest.importorskip("torch")
    sample = runpy.run_path(SAMPLES / "transformer_block.py")
    results = sample["outputs"](device)
    # Two steps of bf16, at the size of the output or of the residual that was added into it.
    torch.testing.assert_close(results["KL"], results["PyTorch"], rtol=2**-6, atol=2**-6)
    if device == "cuda":
        assert torch.equal(results["KL in a CUDA graph"], results["KL"])
    ours, theirs = (sample["losses"](device, sample[name]) for name in ("KL", "PYTORCH"))
    assert ours == pytest.approx(theirs, rel=1e-4) and ours[-1] < 0.9 * ours[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_llama_has_the_same_logits_and_gradients_with_the_kernels(device):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    sample = runpy.run_path(str(SAMPLES / "llama.py"))
    original = sample["tiny_model"](device)
    swapped = sample["swap_in_kernels"](copy.deepcopy(original))
    tokens = torch.randint(203, (2, 77), device=device)
    torch.testing.assert_close(swapped(tokens).logits, original(tokens).logits)
    ours, theirs = (
        torch.autograd.grad(sample[loss](model, tokens), list(model.parameters()))
        for loss, model in (("loss_with_kernels", swapped), ("usual_loss", original))
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)
    with pytest.raises(ValueError, match="no padding mask"):
        swapped(tokens, attention_mask=tokens > 9)
