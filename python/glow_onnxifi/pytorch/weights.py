"""Notices when a weight changes after the library has packed it.

A tensor's version counter misses writes through `.data`. So its storage is marked copy-on-write instead, with no
second owner: PyTorch removes the mark, at no cost, before it lets anything write there. Some readers remove it too,
so a digest then tells whether the contents differ.
"""

import ctypes
import hashlib
import threading
import weakref
from pathlib import Path

import torch

is_marked = torch._C._is_cow_tensor
address_of = torch._C._data_address

lock = threading.RLock()
# Counts markings. While it stands still, a storage that is marked has not been written to.
epoch = 0
digests: "weakref.WeakKeyDictionary[torch.UntypedStorage, bytes]" = weakref.WeakKeyDictionary()


def watch(tensor: torch.Tensor) -> bytes | None:
    """Marks the tensor's storage and returns its digest, or None if writes to it could go unnoticed."""
    global epoch
    storage = tensor.untyped_storage()
    with lock:
        if not storage.resizable() and storage not in digests and is_mapped_privately(storage.data_ptr()):
            take_over(storage)
        # One that is not resizable shares its memory with NumPy, another process or a file.
        if not storage.resizable() or storage.is_shared():
            digests[storage] = b""
            return None
        if not is_marked(tensor) or storage not in digests:
            contents = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())
            digests[storage] = hashlib.sha256(contents).digest()
            epoch += 1
            try:
                torch._lazy_clone(tensor.detach())
            except RuntimeError:  # Its allocator cannot copy on write.
                return None
        return digests[storage]


def is_mapped_privately(address: int) -> bool:
    """Whether the address lies in a file that is mapped the way in which checkpoints are loaded."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, _, _, inode = line.split()[:5]
        if inode != b"0" and access.endswith(b"p"):
            start, end = (int(bound, 16) for bound in span.split(b"-"))
            if start <= address < end:
                return True
    return False


def take_over(storage: torch.UntypedStorage) -> None:
    """Moves the contents into PyTorch's own memory, which can be marked. All tensors on the storage follow."""
    other = storage.clone()
    storage._swap_data_ptr_(other)
    # An array may still point into the mapping.
    storage._former_memory = other
