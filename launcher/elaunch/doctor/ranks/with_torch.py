"""One all-reduce in torch."""

import torch

import elaunch
from elaunch.doctor import ranks

if __name__ == "__main__":
    job = elaunch.init("torch")
    vector = torch.full((ranks.LENGTH,), job.rank + 1.0, device=job.device)
    torch.distributed.all_reduce(vector)
    how = "by NCCL on two GPUs" if vector.is_cuda else "by gloo on the CPU"
    ranks.answer(job.rank, [vector.min().item(), vector.max().item()], f"summed a vector {how}")
    torch.distributed.destroy_process_group()
