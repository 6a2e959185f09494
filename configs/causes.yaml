# The known causes. Where several match, the first one gives the incident its kind.
- name: device-assert
  kind: device
  fatal: true
  contains: [device-side assert triggered, CUDA_ERROR_ASSERT]
  advice: >-
    A kernel's assertion failed, most often over an index or a label that is out of range. Run the
    step with CUDA_LAUNCH_BLOCKING=1, or on the CPU, to see the line.

- name: device-hardware
  kind: device
  fatal: true
  contains:
    - CUDA_ERROR_ECC_UNCORRECTABLE
    - CUDA_ERROR_NVLINK_UNCORRECTABLE
    - uncorrectable ECC error
    - uncorrectable NVLink error
    - has fallen off the bus
  advice: >-
    The GPU itself is failing. Look for Xid lines in dmesg, and reset it or take the node out.

- name: device-error
  kind: device
  fatal: true
  contains:
    - CUDA_ERROR_LAUNCH_FAILED
    - CUDA_ERROR_LAUNCH_TIMEOUT
    - CUDA_ERROR_ILLEGAL_
    - CUDA_ERROR_MISALIGNED_ADDRESS
    - CUDA_ERROR_HARDWARE_STACK_ERROR
    - unspecified launch failure
    - an illegal memory access was encountered
    - an illegal instruction was encountered
    - "CUDA error: misaligned address"
  advice: >-
    A kernel failed on the device. If it recurs, suspect device memory first: try a smaller batch or
    model, or in JAX a lower XLA_PYTHON_CLIENT_MEM_FRACTION. If it follows one GPU, suspect that GPU.

- name: device-out-of-memory
  kind: oom
  contains:
    - CUDA out of memory
    - HIP out of memory
    - "CUDA error: out of memory"
    - CUDA_ERROR_OUT_OF_MEMORY
    - CUBLAS_STATUS_ALLOC_FAILED
    - "RESOURCE_EXHAUSTED: Out of memory"
    - Ran out of memory in memory space
    - "RESOURCE_EXHAUSTED: Error allocating device buffer"
  advice: >-
    Device memory ran out. Use a smaller batch for each rank, recompute activations or shard the
    optimizer, and check that no other process holds the GPU.

- name: host-out-of-memory
  kind: oom
  contains: ["can't allocate memory", Cannot allocate memory, "std::bad_alloc", for an array with shape]
  advice: >-
    The host's memory ran out. Use fewer loader workers, prefetch less or raise the container's
    limit. If memory grows steadily, try memory.allocator=tcmalloc.

- name: xla-rendezvous
  kind: rendezvous
  secondary: true
  contains: ["and may be stuck:", threads to join the rendezvous]
  cleared_by: [This thread is unstuck, Thread is unstuck]
  advice: >-
    One of this process's devices never came to a collective. Look for a device error just before.
    With none, suspect device memory: try a smaller batch or model, or a lower
    XLA_PYTHON_CLIENT_MEM_FRACTION, which leaves NCCL more room.

- name: xla-waiting
  secondary: true
  contains: [the leader has not marked the rendezvous as completed]
  cleared_by: [This thread is unstuck, Thread is unstuck]
  advice: >-
    All of this process's devices came to a collective, and then waited, most likely for another
    process to set up NCCL with them. If every process logged this, check the network between the
    hosts and NCCL_SOCKET_IFNAME, and run with NCCL_DEBUG=INFO.

- name: full-shared-memory
  contains:
    - insufficient shared memory
    - out of shared memory
    - unable to allocate shared memory
    - unable to write to file </torch_
    - Error while creating shared memory segment
  advice: >-
    /dev/shm is full; a container gets 64 MB by default. Give it more (docker's --shm-size, or an
    emptyDir with medium Memory), or use fewer loader workers.

- name: ptxas
  contains: [ptxas exited with non-zero, ptxas fatal, Failed to launch ptxas, PTXASError]
  advice: >-
    ptxas, which compiles GPU kernels, failed. It needs room in TMPDIR and in memory, and a version
    that knows this GPU.

- name: full-disk
  contains: [No space left on device, Disk quota exceeded]
  advice: A disk is full. Free some space, or move TMPDIR, the caches or run.dir to another one.

- name: nccl
  secondary: true
  contains:
    - NCCL error
    - ncclSystemError
    - ncclInternalError
    - ncclRemoteError
    - ncclUnhandledCudaError
    - ncclInvalidUsage
    - Watchdog caught collective operation timeout
  advice: >-
    NCCL failed. Run with NCCL_DEBUG=INFO for its reason, and check NCCL_SOCKET_IFNAME, the size of
    /dev/shm and the limit on locked memory.
