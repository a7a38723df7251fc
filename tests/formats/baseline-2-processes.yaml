format: 2
torch: 2.14.1
plugin: 0.3.0
card: "NVIDIA H100 80GB HBM3"
world_size: 8
tests:
  test_ranks:
    peak: 4096
    unreleased: 8
    unreleased_count: 1
    devices:
      - {peak: 16, unreleased: 8}
    peak_lines: {x3f1a09c2: 16}
    unreleased_lines: {x3f1ab7e4: 8}
    packages: {timm: "1.0", transformers: 5.26.0}
    processes:
      "rank 1":
        peak: 4096
        unreleased: 0
        unreleased_count: 0
        device_indices: [1]
