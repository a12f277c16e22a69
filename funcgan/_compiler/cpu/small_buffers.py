"""Moves a C++ driver's small buffers to its stack, since making a tensor costs more than a small layer does.

Only a buffer of which the driver takes nothing but the address is moved. Any other use keeps it a tensor.
"""

import re

import torch

_LARGEST, _BUDGET = 1 << 16, 1 << 19  # Bytes, for one buffer and for all of them.
_TYPE = "struct OnStack { void* data; void* data_ptr() const { return data; } void reset() const {} };\n"

_NUMBERS = re.compile(r"static constexpr int64_t \*?(int_array_\d+)(?:\[\])? *=(.*);")
_ALLOCATION = re.compile(
    r"AtenTensorHandle (?P<name>buf\d+)_handle;\s+AOTI_TORCH_ERROR_CODE_CHECK\(aoti_torch_empty_strided\("
    r"\d+, (?P<sizes>\w+), (?P<strides>\w+), cached_torch_dtype_(?P<dtype>\w+), "
    r"cached_torch_device_type_cpu,\s+0, &\1_handle\)\);\s+RAIIAtenTensorHandle \1\(\1_handle\);"
)
_REUSE = re.compile(
    r"auto (?P<name>buf\d+) = (?:std::move\(|wrap_with_raii_handle_if_needed\(reinterpret_tensor_wrapper\()"
    r"(?P<old>buf\d+)(?:, \d+, \w+, \w+, 0L\))?\);"
)
_HARMLESS = re.compile(r"\bbuf\d+\.(?:data_ptr|reset)\(\)")


def moved_to_stack(source: str) -> str:
    first: dict[str, str] = {}  # For a buffer that reuses another's memory, the one that allocated it.
    for found in _REUSE.finditer(source):
        first[found["name"]] = first.get(found["old"], found["old"])
    rest = _HARMLESS.sub("", _REUSE.sub("", _ALLOCATION.sub("", source)))
    tensors = {first.get(name, name) for name in re.findall(r"\bbuf\d+\b", rest)}
    numbers = {name: [*map(int, re.findall(r"-?\d+", text))] for name, text in _NUMBERS.findall(source)}
    moved: dict[str, int] = {}

    def allocate(found: re.Match[str]) -> str:
        name, axes = found["name"], zip(numbers[found["sizes"]], numbers[found["strides"]], strict=True)
        size = getattr(torch, found["dtype"]).itemsize * (1 + sum((n - 1) * stride for n, stride in axes))
        if name in tensors or not 0 < size <= min(_LARGEST, _BUDGET - sum(moved.values())):
            return found[0]
        moved[name] = size
        return f"alignas(64) char {name}_data[{size}]; OnStack {name}{{{name}_data}};"

    def reuse(found: re.Match[str]) -> str:
        return f"auto {found['name']} = {found['old']};" if first[found["name"]] in moved else found[0]

    source = _REUSE.sub(reuse, _ALLOCATION.sub(allocate, source))
    return source.replace("void inductor_entry_impl(\n", f"{_TYPE}void inductor_entry_impl(\n")
