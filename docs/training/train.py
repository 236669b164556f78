"""Holds an exported drop-in to the module that it was made from: gradients, a loss curve, memory and time."""

import argparse
import copy
import importlib
import runpy
import sys
import time

import torch
from race import DEVICE, Contender, forward_host_us, peak_bytes, race

MOST_GAP = 0.02  # between the two loss curves, as a share of PyTorch's loss
MOST_ERROR = 0.02  # of an output or a gradient, in the L2 norm
MODES = {"default": "default", "max-autotune": "max-autotune-no-cudagraphs"}  # race.py captures the graphs itself


def make_drop_in(kind, original, dtype):
    module = kind(device=DEVICE, dtype=dtype)
    module.load_state_dict(original.state_dict())
    return module


def compare_gradients(ours, theirs):
    """Both in bfloat16, against the original in float64. It makes the first call, which builds the kernels."""
    exact = Contender("float64", copy.deepcopy(theirs.module).double(), theirs.x.double(), theirs.dy.double())
    truths, found = exact.step(), [ours.step(), theirs.step()]
    print(f"\n{'Error against float64':<32}{'drop-in':>10}{'PyTorch':>10}")
    passed = True
    for name, truth in truths.items():
        mine, other = (float((each[name].double() - truth).norm() / truth.norm()) for each in found)
        print(f"  {name:<30}{mine:>10.1e}{other:>10.1e}")
        passed &= mine <= MOST_ERROR
    return passed


def compare_training(build, kind, shape, steps):
    """Both learn a noisy teacher's answers from the same start and batches, under autocast with float32 parameters."""
    teacher, original = build(), build()
    students = [make_drop_in(kind, original, torch.float32), original]
    optimizers = [torch.optim.Adam(student.parameters(), lr=2e-3) for student in students]
    print(f"\n{'Loss at step':<32}{'drop-in':>10}{'PyTorch':>10}")
    curves = []
    for step in range(1, steps + 1):
        x = torch.randn(shape, device=DEVICE)
        with torch.no_grad():
            target = teacher(x)
            target += 0.25 * target.std() * torch.randn_like(target)
        losses = []
        for student, optimizer in zip(students, optimizers, strict=True):
            with torch.autocast(DEVICE, dtype=torch.bfloat16):
                y = student(x)
            loss = torch.nn.functional.mse_loss(y.float(), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        curves.append(losses)
        if step == 1 or step % 20 == 0:
            print(f"  {step:<30}{losses[0]:>10.6f}{losses[1]:>10.6f}")
    ours, theirs = torch.tensor(curves, dtype=torch.float64).T
    gap = float((ours / theirs - 1).abs().max())
    print(f"  The curves are at most {gap:.3%} apart in {steps} steps; {MOST_GAP:.0%} is allowed.")
    return gap <= MOST_GAP and bool(ours[-1] < ours[0])


def compare_times(contenders, laps):
    """The first is the drop-in, and the second eager PyTorch."""
    graphs, plain, host = race(contenders, laps)
    print(f"\n{'Forward and backward':<32}{'graph, us':>12}{'no graph, us':>14}{'host, us':>10}{'peak, MiB':>11}")
    for each in contenders:
        graphed, ungraphed, hosted = (times[each.name].median() for times in (graphs, plain, host))
        print(f"  {each.name:<30}{graphed:>12.1f}{ungraphed:>14.1f}{hosted:>10.1f}{peak_bytes(each) / 2**20:>11.1f}")
    ours, eager, *compiled = (each.name for each in contenders)
    for how, times in (("As CUDA graphs", graphs), ("Without graphs", plain)):
        rival = min(compiled or [eager], key=lambda name, times=times: times[name].median())
        low, high = (times[rival] / times[ours]).quantile(torch.tensor([0.25, 0.75]))
        speedup = times[rival].median() / times[ours].median()
        print(f"  {how}: {speedup:.2f}x over {rival} (half of the laps: {low:.2f}x to {high:.2f}x)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original", metavar="FILE.py:CLASS")
    parser.add_argument("export", metavar="NAME", help="of the export, whose folder is on PYTHONPATH")
    parser.add_argument("--input", default="262144x64", help="the shape of the module's one argument")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--laps", type=int, default=101)
    parser.add_argument("--modes", nargs="*", choices=MODES, default=list(MODES), help="of torch.compile")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(3, f"PyTorch {torch.__version__} finds no GPU here.\n")
    sys.stdout.reconfigure(line_buffering=True)
    file, _, name = options.original.rpartition(":")
    original_kind = runpy.run_path(file)[name]
    kind = getattr(importlib.import_module(f"{options.export}.pytorch"), name)
    shape = [int(size) for size in options.input.split("x")]

    def build():
        return original_kind().to(DEVICE)

    print(f"{name} at {options.input} in bfloat16, on the {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    torch.manual_seed(0)
    original, x = build().bfloat16(), torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)
    with torch.no_grad():
        dy = torch.randn_like(original(x))
    contenders = [
        Contender("drop-in", make_drop_in(kind, original, torch.bfloat16), x, dy),
        Contender("eager", original, x, dy),
    ]
    passed = compare_gradients(*contenders)
    passed &= compare_training(build, kind, shape, options.steps)
    ours, theirs = (forward_host_us(each, options.laps) for each in contenders)
    print(f"\nA forward call without gradients takes the host {ours:.1f} us, and {theirs:.1f} us in eager PyTorch.")
    if not options.modes:
        compare_times(contenders, options.laps)
    for mode in options.modes:  # each is raced as soon as it is compiled, so the last table has them all
        started = time.monotonic()
        compiled = torch.compile(copy.deepcopy(original), mode=MODES[mode], fullgraph=True, dynamic=False)
        contenders.append(Contender(f"torch.compile {mode}", compiled, x, dy))
        contenders[-1].step()
        print(f"\n{contenders[-1].name} took {time.monotonic() - started:.0f} s to compile.")
        compare_times(contenders, options.laps)
    print("\nThe drop-in agrees with PyTorch." if passed else "\nThe drop-in does NOT agree with PyTorch.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
