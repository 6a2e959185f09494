# Known causes of failure. If several match, the first one sets the incident's kind.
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
    - CUDA_ERROR_CONTAINED
    - Invalid access of peer GPU memory
    - hipErrorECCNotCorrectable
    - HW Exception by GPU node
  advice: >-
    The GPU or a link between GPUs is failing. Look for Xid or amdgpu lines in dmesg, and reset the
    GPU or take the node out.

- name: device-unavailable
  kind: device
  contains:
    - are busy or unavailable
    - CUDA_ERROR_DEVICE_UNAVAILABLE
    - "error: invalid device ordinal"
    - No CUDA GPUs are available
    - No HIP GPUs are available
    - "error: no CUDA-capable device is detected"
    - "error: no ROCm-capable device is detected"
    - system not yet initialized
    - CUDA_ERROR_SYSTEM_NOT_READY
    - unsupported display driver / cuda driver combination
    - "RuntimeError: CUDA unknown error"
    - "RuntimeError: CUDA driver initialization failed"
    - "RuntimeError: Unexpected error from cudaGetDeviceCount"
    - "RuntimeError: Unable to initialize backend 'cuda'"
    - "RuntimeError: Unable to initialize backend 'rocm'"
  advice: >-
    The rank could not get its GPU. Check that the node shows a GPU for each rank, that no other
    process holds one in exclusive mode, and that the driver and any fabric manager are running.
    `elaunch doctor` tries the node.

- name: tpu-unavailable
  kind: device
  contains: ["RuntimeError: Unable to initialize backend 'tpu'", The TPU is already in use]
  advice: >-
    The rank could not get its TPU. A host serves one process, so set workers.per_node=1 and end any
    other that holds the chips. A slice starts only on all of its hosts.

- name: tpu-halted
  kind: device
  fatal: true
  contains: [Core halted unexpectedly, Accelerator device halted prematurely]
  advice: >-
    A TPU core stopped. Look for a failed on-device check, or for ranks that run different programs.
    If it always happens on one host, create the slice again.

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
    - "CUDA error: hardware stack error"
    - "CUDA error: invalid program counter"
    - "CUDA error: unknown error"
    - CUDA_ERROR_INVALID_PC
    - CUDA_ERROR_INVALID_ADDRESS_SPACE
    - CUDA_ERROR_TENSOR_MEMORY_LEAK
    - operation not supported on global/shared address space
    - tensor memory not completely freed
    - the launch timed out and was terminated
    - Memory access fault by GPU node
    - HSA_STATUS_ERROR_MEMORY_APERTURE_VIOLATION
    - HSA_STATUS_ERROR_MEMORY_FAULT
    - HSA_STATUS_ERROR_EXCEPTION
    - hipErrorIllegalAddress
    - hipErrorLaunchFailure
  advice: >-
    A kernel failed on the device. If it recurs, suspect device memory first: try a smaller batch or
    model, or in JAX a lower XLA_PYTHON_CLIENT_MEM_FRACTION. If it always happens on one GPU,
    suspect that GPU.

- name: device-out-of-memory
  kind: oom
  contains:
    - CUDA out of memory
    - HIP out of memory
    - "CUDA error: out of memory"
    - "HIP error: out of memory"
    - hipErrorOutOfMemory
    - HSA_STATUS_ERROR_OUT_OF_RESOURCES
    - "Cuda failure 2 'out of memory'"
    - "Cuda failure 'out of memory'"
    - Failed to CUDA calloc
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

- name: nccl-watchdog
  secondary: true
  contains: [watchdog got stuck]
  advice: >-
    A CUDA call blocked NCCL's watchdog, so torch ended the process. Look for a hung kernel or a
    failing GPU on that node, and for a peer that stopped first.

- name: collective-mismatch
  kind: desync
  contains: [Is there a distributed collective mismatch, op.preamble.length <= op.nbytes]
  advice: >-
    gloo received a message of another size than it expected. Every rank must make the same
    collectives in the same order, with the same shapes.

- name: nccl-network
  secondary: true
  contains: [Got completion from peer, Got completion with error, async fatal event]
  advice: >-
    An InfiniBand or RoCE transfer failed. If no peer had died first, check the links of the two
    hosts that the line names, with ibstat.

- name: nccl
  secondary: true
  contains:
    - NCCL error
    - ncclSystemError
    - ncclInternalError
    - ncclRemoteError
    - ncclUnhandledCudaError
    - ncclInvalidUsage
    - NCCL communicator was aborted
    - NCCL operation timed out
    - Duplicate GPU detected
    - Multiple Ranks are using the same GPU
    - Failed to bind NVLink SHARP
    - Watchdog caught collective operation timeout
  advice: >-
    NCCL failed. Run with NCCL_DEBUG=INFO for its reason, and check NCCL_SOCKET_IFNAME, the size of
    /dev/shm and the limit on locked memory.
