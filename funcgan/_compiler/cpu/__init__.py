"""The direct route on a CPU: Inductor with a C++ driver, and each pass beside the kernel that it calls."""
