"""The installed torch, as the doctor tries it. This starts CUDA."""

from elaunch.frameworks.interface import Build

TRIAL = "import torch; print(torch.cuda.is_available())"


def examine() -> Build:
    import torch

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    # A build with no kernels for a GPU still counts it.
    torch.ones(2, device="cuda" if gpus else "cpu").sum().item()
    cuda, hip = torch.version.cuda, torch.version.hip
    libraries = [f"{name} {version}" for name, version in (("CUDA", cuda), ("HIP", hip)) if version]
    if torch.distributed.is_available() and torch.distributed.is_nccl_available():
        version = ".".join(map(str, torch.cuda.nccl.version()))
        libraries.append(f"{'RCCL' if hip else 'NCCL'} {version}")
    major = int(cuda.partition(".")[0]) if cuda else None
    return Build(str(torch.__version__), tuple(libraries), major, gpus, rocm=bool(hip))
