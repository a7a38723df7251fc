"""Print the card, and the memory in use on it outside torch's allocator as each library starts, as JSON."""

import json

import torch


def outside_the_allocator():
    """Other processes on the card count too."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


if __name__ == "__main__":
    card = torch.cuda.get_device_properties(0)
    found = {
        "card": card.name,
        "capability": card.major * 10 + card.minor,
        "multiprocessors": card.multi_processor_count,
        "capacity": card.total_memory,
        "torch": torch.__version__,
    }
    matrix = torch.ones(64, 64, device="cuda")
    context = found["context"] = {"first tensor": outside_the_allocator()}
    matrix @ matrix
    context["cuBLAS"] = outside_the_allocator()
    torch.nn.Conv2d(8, 8, 3).cuda()(torch.ones(1, 8, 32, 32, device="cuda")).sum().backward()
    context["cuDNN"] = outside_the_allocator()
    print(json.dumps(found))
