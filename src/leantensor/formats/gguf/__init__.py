"""GGUF files, and the graphs that llama.cpp runs for them."""
