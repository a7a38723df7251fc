format: 2
torch: 2.14.1
plugin: 0.2.0
card: "NVIDIA H100 80GB HBM3"
tests:
  test_on_one:
    peak: 4096
    unreleased: 0
    unreleased_count: 0
    device_indices: [1]
  test_on_two:
    peak: 2048
    unreleased: 8
    unreleased_count: 1
    devices:
      - {peak: 2048, unreleased: 8}
      - {peak: 512, unreleased: 0}
    device_indices: [0, 3]
