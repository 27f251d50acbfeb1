"""The GPU back end. With TRITON_INTERPRET=1 set before triton is imported, it runs on a CPU."""
