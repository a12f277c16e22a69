"""Which of a C++ driver's buffers go on its stack."""

import re

import pytest

from funcgan._compiler.cpu.small_buffers import moved_to_stack


def driver(lines, sizes="{3L, 5L}", strides="{8L, 1L}", count=1):
    allocations = [
        f"AtenTensorHandle buf{i}_handle;\n"
        "AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(2, int_array_0, int_array_1, "
        f"cached_torch_dtype_int64, cached_torch_device_type_cpu, 0, &buf{i}_handle));\n"
        f"RAIIAtenTensorHandle buf{i}(buf{i}_handle);"
        for i in range(count)
    ]
    tables = [f"static constexpr int64_t int_array_{i}[] = {x};" for i, x in enumerate((sizes, strides))]
    return "\n".join([*tables, *allocations, *lines])


def on_stack(source):
    return [int(size) for size in re.findall(r"char buf\d+_data\[(\d+)\]", moved_to_stack(source))]


MOVE = "auto buf7 = std::move(buf0);"
RESHAPE = "auto buf8 = wrap_with_raii_handle_if_needed(reinterpret_tensor_wrapper(buf7, 1, a, b, 0L));"


def test_a_buffer_that_only_kernels_use_gets_room_for_its_strides():
    source = driver([MOVE, RESHAPE, "kernel(buf8.data_ptr());", "buf8.reset();"])
    assert on_stack(source) == [8 * (2 * 8 + 5)]
    assert "auto buf7 = buf0;\nauto buf8 = buf7;" in moved_to_stack(source)


@pytest.mark.parametrize(
    "use", ["output_handles[0] = buf8.release();", "aoti_torch_cpu_mm_out(buf0, x, y);", "view(buf7, 4L);"]
)
def test_a_buffer_stays_a_tensor_if_it_or_a_later_user_of_its_memory_must_be_one(use):
    source = driver([MOVE, RESHAPE, use])
    assert moved_to_stack(source) == source


def test_the_stack_takes_no_large_buffer_and_only_so_many_small_ones():
    assert on_stack(driver([], "{2L, 8192L}", "{8192L, 1L}")) == []
    assert on_stack(driver([], "{1L, 8192L}", "{8192L, 1L}", count=20)) == [65536] * 8
