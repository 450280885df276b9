"""PyTorch's files, read without `torch.load`.

That refuses a whole checkpoint for one foreign object, and either loads all of it or maps it. A
mapped file that is rewritten kills the process with SIGBUS.
"""
