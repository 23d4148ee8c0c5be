"""Seconds from wrapping a Llama to the end of its first step, with empty compiler caches, beside FSDP2's.

python benchmarks/first_step.py [--layers 32 64] [--ranks 2]
"""

import argparse
import os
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


def launch(wrapper, layers, ranks):
    with tempfile.TemporaryDirectory() as cache:  # the compiler's precompiled headers go to the temporary folder
        caches = {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache, "TMPDIR": cache}
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        command = [*torchrun, __file__, "--measure", wrapper, "--layers", str(layers)]
        output = subprocess.run(command, env=os.environ | caches, stdout=subprocess.PIPE, text=True, check=True).stdout
    first, later = map(float, output.split()[-2:])
    print(f"{wrapper:10}{layers:4} layers: {first:6.1f} s to the end of the first step, then {later:.2f} s", flush=True)
    return first


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[32, 64])
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    shallow, *deeper = arguments.layers
    if arguments.measure:
        measure(arguments.measure, shallow)
    else:
        peer, ours = (launch(wrapper, shallow, arguments.ranks) for wrapper in ("FSDP2", "autoshard"))
        print(f"  {ours / peer:.2f}x FSDP2 with each block compiled")
        for count in deeper:
            print(f"  {launch('autoshard', count, arguments.ranks) / ours:.2f}x the time for {shallow} layers")
