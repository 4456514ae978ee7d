"""A runtime that lets vLLM's own CPU offloading run where the device is a CPU too. It copies at once."""

import ctypes

import numpy as np
from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory


class Stream(CopyStream):
    def submit(self, batch, num_ops):
        for index in range(num_ops):
            ctypes.memmove(int(batch.dst_ptrs[index]), int(batch.src_ptrs[index]), int(batch.sizes[index]))

    def done(self):
        return True

    def _nothing(self, *args):
        return None

    wait_for_compute = make_compute_wait = wait_for = abort = synchronize = elapsed_seconds = _nothing


class Engine(CopyEngine):
    def __init__(self, device_to_cpu):
        self.device_to_cpu = device_to_cpu

    def new_stream(self):
        return Stream()

    def new_batch(self, num_ops):
        return CopyBatch(np.zeros(num_ops, np.uint64), np.zeros(num_ops, np.uint64), np.zeros(num_ops, np.int64))


class Runtime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True)

    def create_copy_engine(self, *, device_to_cpu, **_):
        return Engine(device_to_cpu)


DeviceRuntimeFactory.register(PlatformEnum.CPU, __name__, "Runtime")
