"""Record CPU tensors through torch's profiler, which sees one thread and can't be shared."""
