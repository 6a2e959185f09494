"""Joins, and then has its exit held up. Usage: blocked_exit.py torch|jax KIND_FOR_EACH_RANK..."""

import atexit
import multiprocessing
import os
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from script import FOLDER, RANK, note

if sys.argv[1] == "torch":
    import torch

    torch.distributed.init_process_group("gloo")
    torch.distributed.all_reduce(torch.ones(1))
else:
    import jax

    jax.distributed.initialize()


def prefetch_for_ever():
    batches = queue.Queue(2)
    while True:
        batches.put(0)


def upload():
    for _ in range(120):
        with open(os.devnull, "wb") as file:
            file.write(bytes(1 << 10))
        time.sleep(0.1)
    note("uploaded")


unflushed = (FOLDER / f"result-{RANK}").open("w")
atexit.register(unflushed.close)
unflushed.write("result")
match sys.argv[2 + RANK]:
    case "thread":
        threading.Thread(target=prefetch_for_ever, name="feeder").start()
    case "executor":
        ThreadPoolExecutor(thread_name_prefix="pool").submit(prefetch_for_ever)
    case "handler":
        atexit.register(prefetch_for_ever)
    case "child":
        multiprocessing.get_context("fork").Process(target=prefetch_for_ever).start()
    case "upload":
        threading.Thread(target=upload).start()
note("end")
