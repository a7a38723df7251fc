"""Small traces in every format, written as the frameworks write them."""

import json
import pickle

MIB = 1 << 20


def memory(
    ts, size, address=None, level=None, *, kind=1, index=0, tid=1, pid=9, reserved=None, name="[memory]"
):
    optional = {"Addr": address, "Total Allocated": level, "Total Reserved": reserved}
    args = {"Bytes": size, "Device Type": kind, "Device Id": index}
    args |= {key: value for key, value in optional.items() if value is not None}
    return {"ph": "i", "name": name, "pid": pid, "tid": tid, "ts": ts, "args": args}


def span(category, name, ts, dur, *, pid=9, tid=1, args=None):
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": pid,
        "tid": tid,
        "ts": ts,
        "dur": dur,
        "args": args or {},
    }


def chrome(*events, **keys):
    return json.dumps({"schemaVersion": 1, **keys, "traceEvents": events, "traceName": "x"}).encode()


def training_step(scratch=8 * MIB, operator="aten::mm", index=0, **keys):
    """From 100 MiB: a 4 MiB output that stays, `scratch` for 300 us, then an older 2 MiB is freed."""
    start = 100 * MIB
    return chrome(
        span("Trace", "PyTorch Profiler (0)", 1000, 5000, pid="Spans", tid="PyTorch Profiler"),
        span("python_function", "train.py(3): step", 1100, 3000),
        span("python_function", "nn.Module: Linear_0", 1200, 2000),
        span("python_function", "torch/nn/modules/linear.py(124): forward", 1250, 1900),
        span("cpu_op", "aten::linear", 1300, 1500),
        span("cpu_op", "aten::empty", 1400, 200),
        span("cpu_op", operator, 1900, 600),
        span("cuda_runtime", "cudaLaunchKernel", 2100, 50, args={"correlation": 5}),
        span("kernel", "gemm", 2200, 400, pid=index, tid=7, args={"correlation": 5}),
        memory(1500, 4 * MIB, 0xA, start + 4 * MIB, index=index, reserved=128 * MIB),
        memory(2000, scratch, 0xB, start + 4 * MIB + scratch, index=index, reserved=256 * MIB),
        memory(2300, -scratch, 0xB, start + 4 * MIB, index=index, reserved=256 * MIB),
        memory(4500, -2 * MIB, 0xC, start + 2 * MIB, index=index, reserved=256 * MIB),
        memory(4600, 64 * MIB, 0xA, 64 * MIB, kind=0, index=-1, reserved=0),
        **keys,
    )


def entry(action, size, address=None, frames=(), **more):
    where = {} if address is None else {"addr": address}
    stack = [{"filename": file, "line": line, "name": name} for file, line, name in frames]
    return {"action": action, "size": size, "stream": 0, "frames": stack, **where, **more}


def freed(size, address, **more):
    return [entry("free_requested", size, address, **more), entry("free_completed", size, address, **more)]


def segment(total, device=0, **blocks):
    """`blocks` gives a requested size for each state."""
    listed = [{"size": size + 512, "requested_size": size, "state": state} for state, size in blocks.items()]
    return {"device": device, "total_size": total, "segment_pool_id": (0, 0), "blocks": listed}


def snapshot(segments, *histories, protocol=4, **keys):
    return pickle.dumps({"segments": segments, "device_traces": list(histories), **keys}, protocol)


def varint(number):
    number %= 1 << 64
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def message(*fields):
    """Protobuf from (number, value) pairs. It shares nothing with the readers' schemas, so it tests them."""
    encoded = b""
    for number, value in fields:
        if isinstance(value, int):
            encoded += varint(number << 3) + varint(value)
        else:
            body = value.encode() if isinstance(value, str) else value
            encoded += varint(number << 3 | 2) + varint(len(body)) + body
    return encoded


def tf_node(name, start, duration, *, records=(), outputs=(), inputs="", allocator="GPU_0_bfc"):
    used = message((1, allocator), *((6, message((1, at), (2, size))) for at, size in records))
    tensors = [
        (7, message((1, slot), (3, message((4, message((1, size), (3, allocator)))))))
        for slot, size in enumerate(outputs)
    ]
    return message((1, name), (2, start), (5, duration), (6, used), *tensors, (8, f"{name} = Op({inputs})"))


def step_stats(nodes_by_device):
    devices = nodes_by_device.items()
    return message(*((1, message((1, name), *((2, node) for node in nodes))) for name, nodes in devices))


def run_metadata():
    """A chain of 4, 8 and 16 bytes. Each free is under the node that allocated, so file order peaks at 16."""
    nodes = [
        tf_node("a", 100, 10, records=[(101, 4), (119, -4)]),
        tf_node("b", 110, 10, records=[(111, 8), (129, -8)]),
        tf_node("c", 120, 10, records=[(121, 16), (140, -16)]),
    ]
    return message((1, step_stats({"/job:localhost/replica:0/task:0/device:GPU:0": nodes})))


RUN_METADATA_TEXT = b"""# saved by hand
step_stats { dev_stats { device: "/gpu:0"
  node_stats { node_name: "a" all_start_micros: 100 all_end_rel_micros: 10 scheduled_micros: 99
    memory { allocator_name: "gpu_bfc" peak_bytes: 4
      allocation_records { alloc_micros: 101 alloc_bytes: 4 }
      allocation_records { alloc_micros: 119 alloc_bytes: -4 } } }
  node_stats { node_name: "b" all_start_micros: 110 output { tensor_description { dtype: DT_FLOAT } }
    memory { allocator_name: "gpu_bfc" allocation_records { alloc_micros: 111 alloc_bytes: 8 } } } } }
partition_graphs { node { name: "a" attr { key: "T" value { type: DT_FLOAT f: -1.5 } } } }
"""


def tf_timeline(levels=(4, 12, 12, 8, 24, 0)):
    names = {1: "/device:GPU:0 Compute", 3: "/device:GPU:0/stream:all Compute"}
    events = [{"ph": "M", "name": "process_name", "pid": pid, "args": {"name": names[pid]}} for pid in names]
    events += [span("Op", "Fill", 100, 10, pid=1, args={"name": "a"}), span("Op", "Fill", 105, 3, pid=3)]
    events += [
        {"ph": "C", "cat": "Memory", "name": "GPU_0_bfc", "ts": 100 + step, "args": {"GPU_0_bfc": level}}
        for step, level in enumerate(levels)
    ]
    return json.dumps({"traceEvents": events}).encode()


def xspace():
    """From 1,000 bytes: 512 and 256 on two threads, whose lines start apart; then the 512 is freed."""
    stats = [
        "allocator_name",
        "allocation_bytes",
        "bytes_allocated",
        "addr",
        "tf_op",
        "correlation_id",
        "GPU_0_bfc",
    ]
    events = ["MemoryAllocation", "MemoryDeallocation", "dense/MatMul:MatMul", "cuLaunchKernel", "MemcpyH2D"]
    tables = [
        (field, message((1, key), (2, message((1, key), (2, name)))))
        for field, names in ((4, events), (5, stats))
        for key, name in enumerate(names, 1)
    ]

    def event(name, at_us, lasts_us=0, *values):
        timing = (2, at_us * 10**6), (3, lasts_us * 10**6)
        return 4, message((1, events.index(name) + 1), *timing, *((4, message(*value)) for value in values))

    def change(name, at_us, size, level, address, allocator, *more):
        values = [((1, 1), allocator), ((1, 2), (4, size)), ((1, 3), (4, level)), ((1, 4), (3, address))]
        return event(name, at_us, 0, *values, *more)

    def line(number, name, starts_us, *content):
        return 3, message((1, number), (2, name), (3, 1_700_000_000 * 10**9 + starts_us * 1000), *content)

    by_text, by_reference, correlation = (5, "GPU_0_bfc"), (7, 7), ((1, 6), (3, 77))
    main = [
        event("dense/MatMul:MatMul", 5, 10),
        change("MemoryAllocation", 10, 512, 1512, 0xA, by_text, ((1, 5), (5, "dense/MatMul"))),
        event("cuLaunchKernel", 11, 1, correlation),
        change("MemoryDeallocation", 30, 512, 1256, 0xA, by_text),
    ]
    worker = change("MemoryAllocation", 1, 256, 1768, 0xB, by_reference)
    host = message((2, "/host:CPU"), line(1, "main", 0, *main), line(2, "worker", 19, worker), *tables)
    copy = event("MemcpyH2D", 12, 6, correlation)
    derived = line(8, "TensorFlow Ops", 0, event("dense/MatMul:MatMul", 0, 99))
    gpu = message((1, 1), (2, "/device:GPU:0"), line(7, "Stream #7", 0, copy), derived, *tables)
    return message((1, host), (1, gpu))


# Time, category, address, bytes, allocated and reserved. As in Paddle's files, a free can come first.
PADDLE_EVENTS = [
    (30, "Free", 0xA, -400, 1200, 3000),
    (9, "ReservedAllocate", 0xA, 2000, 1000, 3000),
    (10, "Allocate", 0xA, 400, 1400, 3000),
    (20, "Allocate", 0xB, 200, 1600, 3000),
    (40, "ReservedFree", 0xA, -2000, 1200, 1000),
]


def paddle_json(changes=PADDLE_EVENTS):
    events = [
        span("Operator", "matmul[0.010 ms]", 5, 10, tid="1(C++)"),
        span("CudaRuntime", "cudaLaunchKernel[1.000 us]", 11, 1, tid="1(C++)", args={"correlation id": 77}),
        span("Kernel", "gemm[6.000 us]", 12, 6, pid=0, tid=7, args={"correlation id": 77}),
    ]
    for at, category, address, size, allocated, reserved in changes:
        args = {"place": "Place(gpu:0)", "addr": str(address), "increase_bytes": size, "peak_allocated": 9999}
        args |= {"current_allocated": allocated, "current_reserved": reserved}
        events.append(
            {"name": "[memory]", "ph": "i", "cat": category, "tid": "1(C++)", "ts": at, "args": args}
        )
    return chrome(*events, {}, schemaVersion="1.0.2")


def paddle_protobuf():
    def ns(us):
        return 1_700_000_000 * 10**9 + us * 1000

    types, changes = ["Allocate", "Free", "ReservedAllocate", "ReservedFree"], []
    for at, category, address, size, allocated, reserved in PADDLE_EVENTS:
        fields = (1, ns(at)), (2, types.index(category)), (3, address), (6, size), (7, "Place(gpu:0)")
        changes.append((5, message((1, message(*fields, (8, allocated), (9, reserved), (10, 9999))))))
    kernel = message((1, "gemm"), (2, 4), (3, ns(12)), (4, ns(18)), (5, 0), (7, 7), (8, 77))
    launch = message((1, "cudaLaunchKernel"), (2, ns(11)), (3, ns(12)), (6, 77))
    root = message((1, 0), (2, -1), (3, message((1, "root node"), (2, 7), (3, 0), (4, -1))), *changes)
    operator = message((1, "matmul"), (2, 0), (3, ns(5)), (4, ns(15)))
    call = message((1, 1), (2, 0), (3, operator), (4, message((1, launch), (2, message((1, kernel))))))
    untyped = message((1, 2), (2, 1), (3, message((1, "kernel launch"), (3, ns(6)), (4, ns(14)))))
    return message((1, "1.0.2"), (2, 0), (3, message((1, 1), (2, root), (2, call), (2, untyped))))


def every_format():
    frames = [("??", 0, "at::_ops::mm::call()"), ("/home/ada/train.py", 7, "step")]
    history = [entry("segment_alloc", 4096, 1, time_us=1), entry("alloc", 100, 1, frames, time_us=2)]
    history += [entry("alloc", 50, 2, frames, time_us=3), *freed(100, 1, time_us=4), entry("oom", 9)]
    return {
        "kineto": training_step(),
        "snapshot": snapshot([segment(4096, active_allocated=50)], history),
        "run-metadata": run_metadata(),
        "run-metadata-text": RUN_METADATA_TEXT,
        "tensorflow-timeline": tf_timeline(),
        "xspace": xspace(),
        "paddle": paddle_json(),
        "paddle-protobuf": paddle_protobuf(),
    }
