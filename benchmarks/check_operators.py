"""Compare a dry run's values with the CPU's, over torch's own database of operators and their samples.

    python benchmarks/check_operators.py [--every=N] [NAME...]

Each operator runs forward and backward, in place and with `out=`, in float32 and bfloat16. Exit 1 means that
one was silently wrong: it differed from the CPU, drew no random numbers, and nothing was reported.
"""

import argparse
import itertools
import sys
import warnings
from collections import Counter
from contextlib import suppress

from pytest_gpumem import dryrun

dryrun.activate(dryrun.active() or dryrun.parse_machine("h100"))

import torch  # noqa: E402
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402
from torch.utils._pytree import tree_leaves, tree_map  # noqa: E402

TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
VERDICTS = ("WRONG", "refused", "reported", "random", "equal")
"""Worst first. `refused` is an error from the CUDA kernel's own checks."""
# Their results are uninitialised memory.
UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_")


def run(op, variant, sample, device, widen=False):
    def move(x):
        if isinstance(x, torch.Tensor):
            dtype = torch.float32 if widen and x.dtype == torch.bfloat16 else x.dtype
            wants_grad = x.requires_grad and variant == "backward"
            # Some arguments, as lengths and split points, belong on the CPU.
            stays = op.name == "tensor_split" and x is not sample.input
            return x.detach().to("cpu" if stays else device, dtype, copy=True).requires_grad_(wants_grad)
        return device if isinstance(x, str | torch.device) and str(x) == "cpu" else x

    x, args, kwargs = moved = tree_map(move, (sample.input, sample.args, sample.kwargs))
    result = (op.inplace_variant if variant == "in place" else op)(x, *args, **kwargs)
    if variant == "out":
        out = tree_map(torch.zeros_like, result if isinstance(result, torch.Tensor) else tuple(result))
        op(x, *args, **kwargs, out=out)
        result = out
    outputs = tree_leaves(result)
    leaves = [t for t in tree_leaves(moved) if isinstance(t, torch.Tensor) and t.requires_grad]
    roots = [
        t for t in outputs if isinstance(t, torch.Tensor) and t.requires_grad and t.layout == torch.strided
    ]
    if roots and leaves:
        outputs += torch.autograd.grad([t.abs().sum() for t in roots], leaves, allow_unused=True)
    arguments = [t for t in tree_leaves(moved) if isinstance(t, torch.Tensor)]  # some write to them
    return [
        t.detach().cpu() if isinstance(t, torch.Tensor) else t for t in outputs + arguments if t is not None
    ]


def difference(actual, expected, exact, tolerance, is_batch_norm):
    """`exact` is `expected` in float32. How far the CPU itself is from that shows what rounding can do."""
    try:
        for found, wanted, precise in zip(actual, expected, exact, strict=True):
            rounding = 0
            if isinstance(wanted, torch.Tensor) and wanted.layout == torch.strided:
                if not wanted.numel() and is_batch_norm:  # only CUDA's saves statistics outside training
                    continue
                if wanted.dtype == torch.bfloat16 and wanted.numel() and wanted.shape == precise.shape:
                    rounding = 2 * (wanted - precise).nan_to_num(0, 0, 0).abs().max().item()
            options = {"atol": tolerance + rounding, "rtol": tolerance, "equal_nan": True}
            torch.testing.assert_close(found, wanted, check_dtype=False, **options)
    except (AssertionError, ValueError) as error:
        return " ".join(str(error).split())[:200]
    except TypeError:
        return None if actual == expected else "other objects"
    return None


def judge(op, variant, sample, dtype):
    """A verdict and its reason, or None if the CPU has no answer."""
    try:
        expected = run(op, variant, sample, "cpu")
    except Exception:
        return None
    seen = {}
    dryrun.watch(seen.setdefault)
    try:
        actual, error = run(op, variant, sample, "cuda"), None
    except Exception as raised:
        error = str(raised).partition("\n")[0][:200]
    if reason := seen.get("unmodelled") or seen.get("read"):
        return "reported", reason
    if error is not None:
        return "refused", error
    settings = TOLERANCES[dtype], "batch_norm" in op.name
    reason = difference(actual, expected, expected, *settings)
    if reason and dtype == torch.bfloat16:
        with suppress(Exception):
            reason = difference(actual, expected, run(op, variant, sample, "cpu", widen=True), *settings)
    return ("equal", "") if not reason else ("random", "") if "random" in seen else ("WRONG", reason)


def check(op, dtype, most_samples):
    differentiable = op.supports_autograd and all(
        dtype in op.supported_backward_dtypes(device) for device in ("cpu", "cuda")
    )
    variants = ["backward"] + ["in place"] * bool(op.inplace_variant) + ["out"] * op.supports_out
    torch.manual_seed(0)
    samples = list(itertools.islice(op.sample_inputs("cpu", dtype, requires_grad=differentiable), 200))
    chosen = samples[:: -max(1, len(samples) // most_samples)]
    found = [
        (*each, variant) for variant in variants for s in chosen if (each := judge(op, variant, s, dtype))
    ]
    return min(found, key=lambda each: VERDICTS.index(each[0]), default=None)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these operators")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="only each Nth operator")
    parser.add_argument("--samples", type=int, default=10, metavar="N", help="about this many for each")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    ops = [op for op in op_db if not op.name.startswith(UNDEFINED) and op.name in (args.names or [op.name])]
    counts = {dtype: Counter() for dtype in TOLERANCES}
    for op, dtype in itertools.product(ops[:: args.every], TOLERANCES):
        supported = op.supports_dtype(dtype, "cuda") and op.supports_dtype(dtype, "cpu")
        if supported and (found := check(op, dtype, args.samples)):
            verdict, reason, variant = found
            counts[dtype][verdict] += 1
            if reason:
                print(f"{verdict} {op.full_name}, {dtype}, {variant}: {reason}", flush=True)
    for dtype, count in counts.items():
        print(f"{dtype}: " + ", ".join(f"{count[verdict]} {verdict}" for verdict in reversed(VERDICTS)))
    return int(any(count["WRONG"] for count in counts.values()))


if __name__ == "__main__":
    sys.exit(main())
