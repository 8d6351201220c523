"""llama.cpp, which computes on 8-bit codes as they are. It runs in a process of its own."""
