"""Seconds from wrapping a Llama to the end of its first step, beside FSDP2's with each block compiled.

Each is launched twice: with empty caches, and then with the caches that it has left. The rounds take turns.

python benchmarks/first_step.py [--layers 32 64] [--ranks 2] [--rounds 3]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile


def measure(wrapper, layers):
    """On each rank. Both candidates start with torch and the model imported, and nothing else."""
    import torch
    import torch.distributed as dist
    import workloads
    from measuring import Trainer, now, say, start
    from steps import fsdp

    import autoshard

    mesh = start()
    model = workloads.llama(layers).to(mesh.device_type)
    batch = model.batch(4).to(mesh.device_type)
    dist.barrier()
    began = now()
    if wrapper == "FSDP2":
        model = fsdp(model, mesh, compiled=True)
    else:
        model = autoshard.auto_parallelize(model, mesh, param_fraction=1.1 / mesh.size())
    trainer = Trainer(model, batch)
    trainer()
    first = now() - began
    trainer()
    trainer()
    began = now()
    trainer()
    say(first, now() - began)
    torch.distributed.destroy_process_group()


def launch_twice(wrapper, layers, ranks):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [*torchrun, __file__, "--measure", wrapper, "--layers", str(layers)]
    with tempfile.TemporaryDirectory() as cache:  # the compiler's precompiled headers go to the temporary folder
        caches = dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "AUTOSHARD_CACHE_DIR", "TMPDIR"), cache)
        outputs = [subprocess.check_output(command, env=os.environ | caches, text=True) for _ in range(2)]
    (cold, _), (warm, later) = (map(float, output.split()[-2:]) for output in outputs)
    print(f"{wrapper:10}{layers:4} layers: {cold:5.1f} s cold, {warm:5.1f} s again; then {later:.2f} s", flush=True)
    return cold, warm


def ratios(ours, theirs):
    cold, warm = (
        statistics.median(mine[at] for mine in ours) / statistics.median(t[at] for t in theirs) for at in (0, 1)
    )
    return f"{cold:.2f}x cold and {warm:.2f}x on a second launch"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[32, 64])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    shallow, *deeper = arguments.layers
    if arguments.measure:
        measure(arguments.measure, shallow)
    else:
        wrappers = ("FSDP2", "autoshard")
        rounds = [[launch_twice(name, shallow, arguments.ranks) for name in wrappers] for _ in range(arguments.rounds)]
        peer, ours = zip(*rounds, strict=True)
        print(f"  {ratios(ours, peer)}, of FSDP2's medians")
        for count in deeper:
            print(f"  {ratios([launch_twice('autoshard', count, arguments.ranks)], ours)}, of {shallow} layers'")
